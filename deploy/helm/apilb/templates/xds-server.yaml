{{- /* "helm upgrade --reuse-values" brings an earlier chart's defaults, so any value may be absent. */}}
{{- $clientCA := .Values.clientCA | default dict }}
{{- if and $clientCA.configMap $clientCA.secret }}
{{- fail "clientCA: name a configMap or a secret, not both" }}
{{- end }}
{{- $word := kindIs "string" .Values.affinity | ternary .Values.affinity "" }}
{{- $chosen := .Values.apiserverAffinity | default "client" }}
{{- $apiserverAffinity := ne $chosen "client" | ternary $chosen ($word | default $chosen) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: xds-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: xds-server}
  template:
    metadata:
      labels: {{ include "apilb.texts" (merge (dict "app.kubernetes.io/name" "xds-server") (.Values.podLabels | default dict)) }}
      {{- /* xds-server reads its checks at the start, so a change of them must replace the pods. */}}
      {{- $checksum := empty .Values.checks | ternary dict (dict "checksum/checks" (toJson .Values.checks | sha256sum)) }}
      {{- with merge $checksum (.Values.podAnnotations | default dict) }}
      annotations: {{ include "apilb.texts" . }}
      {{- end }}
    spec:
      serviceAccountName: xds-server
      priorityClassName: {{ quote .Values.priorityClassName }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ include "apilb.texts" . }}
      {{- end }}
      {{- if and .Values.affinity (not $word) }}
      affinity: {{ toJson .Values.affinity }}
      {{- else }}
      affinity:
        nodeAffinity:
          # Not required, since a managed cluster has no such nodes.
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            preference:
              matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      {{- end }}
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      {{- range .Values.tolerations }}
      - {{ toJson . }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- else }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app.kubernetes.io/name: xds-server}
      {{- end }}
      {{- $pod := hasKey .Values "podSecurityContext" | ternary .Values.podSecurityContext (dict "runAsUser" 65532 "fsGroup" 65532) }}
      securityContext: {{ mergeOverwrite (dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault")) $pod | toJson }}
      containers:
      - name: xds-server
        image: {{ include "apilb.image" . | quote }}
        {{- with .Values.image.pullPolicy }}
        imagePullPolicy: {{ . }}
        {{- end }}
        command: [/usr/local/bin/xds-server]
        args:
        - --listen=:18000
        - --advertise-address=$(POD_IP)
        - --namespace={{ .Release.Namespace }}
        - --node-selector=node-role.kubernetes.io/control-plane
        - --tls-cert-file=/etc/apilb/tls/tls.crt
        - --tls-private-key-file=/etc/apilb/tls/tls.key
        - --token-audience=apilb
        - --state-file=/var/lib/apilb/state.json
        - --health-probe-bind-address=:18001
        - --metrics-bind-address=:18002
        - --shutdown-delay-duration=2s
        - --logging-format=json
        - {{ printf "--affinity=%s" $apiserverAffinity | quote }}
        {{- if or $clientCA.configMap $clientCA.secret }}
        - --client-ca-file=/etc/apilb/client-ca/ca.crt
        {{- end }}
        {{- if .Values.checks }}
        - --checks-file=/etc/apilb/checks/checks.json
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        {{- range .Values.extraEnv }}
        - {{ toJson . }}
        {{- end }}
        ports:
        - {name: xds, containerPort: 18000}
        - {name: probes, containerPort: 18001}
        - {name: metrics, containerPort: 18002}
        livenessProbe:
          httpGet: {path: /livez, port: probes}
        readinessProbe:
          httpGet: {path: /readyz, port: probes}
          periodSeconds: 2
        resources: {{ toJson .Values.resources }}
        {{- $container := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
        securityContext: {{ mergeOverwrite $container (.Values.securityContext | default dict) | toJson }}
        volumeMounts:
        - {name: tls, mountPath: /etc/apilb/tls, readOnly: true}
        - {name: state, mountPath: /var/lib/apilb}
        {{- if or $clientCA.configMap $clientCA.secret }}
        - {name: client-ca, mountPath: /etc/apilb/client-ca, readOnly: true}
        {{- end }}
        {{- if .Values.checks }}
        - {name: checks, mountPath: /etc/apilb/checks, readOnly: true}
        {{- end }}
        {{- range .Values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
      volumes:
      - name: tls
        secret:
          secretName: {{ quote .Values.tlsSecret }}
      - name: state
        emptyDir: {}
      {{- $items := list (dict "key" ($clientCA.key | default "ca.crt") "path" "ca.crt") }}
      {{- with $clientCA.configMap }}
      - name: client-ca
        configMap: {{ dict "name" . "items" $items | toJson }}
      {{- end }}
      {{- with $clientCA.secret }}
      - name: client-ca
        secret: {{ dict "secretName" . "items" $items | toJson }}
      {{- end }}
      {{- if .Values.checks }}
      - name: checks
        configMap: {name: apilb-checks}
      {{- end }}
      {{- range .Values.extraVolumes }}
      - {{ toJson . }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: xds-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . dict) }}
  {{- with (.Values.service).annotations }}
  annotations: {{ include "apilb.texts" . }}
  {{- end }}
spec:
  selector: {app.kubernetes.io/name: xds-server}
  ports:
  - {name: xds, port: 18000, targetPort: xds}
  - {name: metrics, port: 18002, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: xds-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: xds-server}
