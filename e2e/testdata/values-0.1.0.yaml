image:
  repository: ghcr.io/apilb/apilb
  # Defaults to the chart's appVersion.
  tag: ""
replicas: 3
# The default affinity: client, none, local or resource.
affinity: client
# A kubernetes.io/tls Secret, which you provide.
tlsSecret: xds-server-tls
priorityClassName: system-cluster-critical
resources:
  requests: {cpu: 50m, memory: 128Mi}
# More flags for xds-server.
extraArgs: []
