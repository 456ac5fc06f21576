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

{{- /* The image of xds-server and of the sidecar. */}}
{{- define "apilb.image" }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- list $image .Values.image.digest | compact | join "@" }}
{{- end }}

{{- /* A value as CEL, whose lists and maps must have one type. Text stays text, and {CEL: ...} is an expression. */}}
{{- define "apilb.cel" }}
{{- $parts := list }}
{{- if kindIs "slice" . }}
{{- range . }}
{{- $parts = append $parts (include "apilb.cel" .) }}
{{- end }}
{{- printf "dyn([%s])" (join ", " $parts) }}
{{- else if not (kindIs "map" .) }}
{{- printf "dyn(%s)" (toJson .) }}
{{- else if hasKey . "CEL" }}
{{- printf "dyn(%s)" .CEL }}
{{- else }}
{{- range $key, $value := . }}
{{- $parts = append $parts (printf "%s: %s" (toJson $key) (include "apilb.cel" $value)) }}
{{- end }}
{{- printf "dyn({%s})" (join ", " $parts) }}
{{- end }}
{{- end }}
