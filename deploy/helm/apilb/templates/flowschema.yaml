# xds-server's probe reads one EndpointSlice. If that waited behind a tenant's requests, the server
# would look slow, and every client would leave it.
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
    - {kind: ServiceAccount, serviceAccount: {name: xds-server, namespace: {{ .Release.Namespace | quote }} } }
    # The discovery of an aggregated API, which shows whether a server reaches it.
    nonResourceRules:
    - {verbs: [get], nonResourceURLs: ["/apis/*"]}
    resourceRules:
    - {verbs: [get], apiGroups: [discovery.k8s.io], resources: [endpointslices], namespaces: [default]}
    {{- range .Values.checkRules }}
    - {{ dict "verbs" .verbs "apiGroups" .apiGroups "resources" .resources "namespaces" (list (.namespace | default "*")) "clusterScope" (empty .namespace) | toJson }}
    {{- end }}
