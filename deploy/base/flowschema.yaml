# xds-server's probe reads one EndpointSlice. If that waited behind a tenant's requests, the server
# would look slow, and every client would leave it. The User is for static pods.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: apilb-probe
spec:
  priorityLevelConfiguration: {name: exempt}
  # Just after "probes", which exempts /readyz.
  matchingPrecedence: 3
  rules:
  - subjects:
    - {kind: ServiceAccount, serviceAccount: {name: xds-server, namespace: apilb-system}}
    - {kind: User, user: {name: "apilb:xds-server"}}
    # The discovery of an aggregated API, which shows whether a server reaches it.
    nonResourceRules:
    - {verbs: [get], nonResourceURLs: ["/apis/*"]}
    resourceRules:
    - {verbs: [get], apiGroups: [discovery.k8s.io], resources: [endpointslices], namespaces: [default]}
