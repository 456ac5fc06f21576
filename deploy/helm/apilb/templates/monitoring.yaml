{{- $monitoring := .Values.monitoring | default dict }}
{{- if ($monitoring.serviceMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: xds-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . $monitoring.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: xds-server}
  endpoints:
  - port: metrics
    interval: {{ $monitoring.serviceMonitor.interval | default "15s" | quote }}
{{- end }}
{{- if ($monitoring.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: apilb
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . $monitoring.prometheusRule.labels) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: apilb-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . ($monitoring.dashboard.labels | default (dict "grafana_dashboard" "1"))) }}
data:
  apilb.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
