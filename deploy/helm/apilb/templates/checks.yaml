{{- with .Values.checks }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: apilb-checks
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ include "apilb.labels" (list $ dict) }}
data:
  checks.json: {{ dict "version" 1 "checks" . | toJson | quote }}
{{- end }}
{{- range $i, $rule := .Values.checkRules }}
{{- $kind := $rule.namespace | empty | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: apilb-checks-{{ $i }}
  {{- with $rule.namespace }}
  namespace: {{ quote . }}
  {{- end }}
rules:
- {{ omit $rule "namespace" | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: apilb-checks-{{ $i }}
  {{- with $rule.namespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: apilb-checks-{{ $i }} }
subjects:
- {kind: ServiceAccount, name: xds-server, namespace: {{ $.Release.Namespace | quote }} }
{{- end }}
