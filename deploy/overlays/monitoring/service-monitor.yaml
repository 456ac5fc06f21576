apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: xds-server
  namespace: apilb-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: xds-server}
  endpoints:
  - port: metrics
    # Often enough for an outage to alert within a minute.
    interval: 15s
