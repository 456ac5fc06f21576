{{- /* A map of labels or annotations. Kubernetes takes only text, and --set makes numbers and booleans. */}}
{{- define "apilb.texts" }}
{{- $texts := dict }}
{{- range $key, $value := . }}
{{- $_ := set $texts $key (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{- /* An object's labels, given the root and any further ones. */}}
{{- define "apilb.labels" }}
{{- $root := first . }}
{{- $own := dict
  "app.kubernetes.io/name" "xds-server"
  "app.kubernetes.io/part-of" "apilb"
  "app.kubernetes.io/instance" $root.Release.Name
  "app.kubernetes.io/version" $root.Chart.AppVersion
  "app.kubernetes.io/managed-by" $root.Release.Service
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- include "apilb.texts" (mergeOverwrite $own (last . | default dict)) }}
{{- end }}
