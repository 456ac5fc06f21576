# Any client may reach xDS, which asks for credentials. Only the monitoring namespace may reach the metrics, which do not.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: xds-server
  namespace: apilb-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: xds-server}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: xds}, {port: probes}]
  - ports: [{port: metrics}]
    from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
