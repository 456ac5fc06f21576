image:
  repository: ghcr.io/apilb/apilb
  # Defaults to the chart's appVersion.
  tag: ""
  # Such as sha256:…, which then decides the image.
  digest: ""
  pullPolicy: ""
# Such as [{name: my-registry}].
imagePullSecrets: []
replicas: 3

# How clients choose an apiserver, unless they or the policy say: client, none, local or resource.
apiserverAffinity: client
# Reads and dry-run creates that each apiserver must serve. docs/half-working.md has the rules. For example:
# - name: webhooks
#   create: /api/v1/namespaces/default/configmaps
#   object: {metadata: {generateName: check-}}
checks: []
# What those need. Each rule is granted to xds-server, and exempt from priority and fairness. For example:
# - {namespace: default, apiGroups: [""], resources: [configmaps], verbs: [create]}
checkRules: []
# More flags for xds-server, and what they need.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# A kubernetes.io/tls Secret for xds-server.NAMESPACE.svc, which you provide unless certManager does.
tlsSecret: xds-server-tls
certManager:
  enabled: false
  # Such as {kind: ClusterIssuer, name: mine}. If empty, the chart makes a CA and the Issuer apilb-ca.
  issuerRef: {}
  # Further names and addresses by which clients reach xds-server.
  dnsNames: []
  ipAddresses: []
# Clients send a ServiceAccount token. An Envoy that is not injected cannot, so name a ConfigMap or a Secret with the CA of
# its certificate. The ConfigMap kube-root-ca.crt lets in the cluster's own client certificates.
clientCA:
  configMap: ""
  secret: ""
  key: ca.crt

# A MutatingAdmissionPolicy that gives new pods the sidecar of apilb inject, in each namespace
# with the label apilb.apilb.github.io/inject=enabled. docs/pods.md has the rules.
inject:
  enabled: false
  # xds-server's CA, as PEM. Defaults to ca.crt in tlsSecret, or else tls.crt, as they are when Helm runs.
  xdsCA: ""
  # Each a HOST:PORT. Defaults to xds-server's Service, by name. Pods with no cluster DNS need an IP address.
  xdsServers: []
  # Each a HOST:PORT, to use beside the kubernetes Service until an xds-server answers.
  apiserverEndpoints: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# The pods' affinity. If empty, they prefer control-plane nodes. A word here is taken for apiserverAffinity.
affinity:
nodeSelector: {}
# In addition to the one for control-plane nodes.
tolerations: []
# If empty, the pods spread over nodes.
topologySpreadConstraints: []
priorityClassName: system-cluster-critical
resources:
  requests: {cpu: 50m, memory: 128Mi}
podAnnotations: {}
podLabels: {}
# Merged over settings that meet the restricted Pod Security profile. Set runAsUser and fsGroup to null where the cluster assigns them.
podSecurityContext: {runAsUser: 65532, fsGroup: 65532}
securityContext: {}
service:
  annotations: {}

monitoring:
  # These two need the Prometheus Operator. The labels are those that your Prometheus selects.
  serviceMonitor:
    enabled: false
    labels: {}
    # Defaults to 15s, which is often enough for an outage to alert within a minute.
    interval: ""
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
