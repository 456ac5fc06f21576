{{- /* What the policy adds to a pod. It is what apilb inject adds, and internal/cli/inject gives the reasons. */}}
{{- define "apilb.sidecar" }}
{{- $inject := .Values.inject }}
{{- $name := printf "xds-server.%s.svc" .Release.Namespace }}
{{- $seeds := prepend ($inject.apiserverEndpoints | default list) "[$(KUBERNETES_SERVICE_HOST)]:$(KUBERNETES_SERVICE_PORT)" }}
container:
  name: apilb-proxy
  image: {{ include "apilb.image" . | quote }}
  restartPolicy: Always
  command: [/usr/local/bin/apilb-proxy]
  args:
  - CEL: '"--reading-listen=127.0.0.1:" + string(variables.port)'
  - --listen=127.0.0.1:0
  - CEL: '"--metrics-bind-address=" + variables.probeHost + ":" + string(variables.port + 1)'
  - --id=$(POD_NAMESPACE)/$(POD_NAME)
  - {{ printf "--apiserver-endpoints=%s" (join "," $seeds) | quote }}
  - --certificate-authority=/var/run/apilb/config/ca.crt
  - {{ printf "--xds-server=%s" ($inject.xdsServers | default (list (printf "%s:18000" $name)) | join ",") | quote }}
  - --xds-server-name={{ $name }}
  - --xds-ca-file=/var/run/apilb/config/xds-ca.crt
  - --xds-token-file=/var/run/apilb/config/xds-token
  - --serving-dir=/var/run/apilb/state/serving
  - --state-file=/var/run/apilb/state/endpoints.json
  - --trust-bundle=/var/run/apilb/serviceaccount/ca.crt
  - --service-account-dir=/var/run/secrets/kubernetes.io/serviceaccount
  env:
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  ports: [{name: apilb-metrics, containerPort: {CEL: variables.port + 1}}]
  startupProbe:
    httpGet: &livez {host: {CEL: variables.probeHost}, path: /livez, port: {CEL: variables.port + 1}}
    periodSeconds: 1
    failureThreshold: 120
  livenessProbe: {httpGet: *livez, timeoutSeconds: 5}
  resources: {{ hasKey $inject "resources" | ternary $inject.resources (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) | toJson }}
  securityContext:
    runAsNonRoot: true
    runAsUser: {CEL: 'object.spec.?securityContext.?runAsUser.orValue(1) == 0 ? dyn(65532) : dyn(null)'}
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  volumeMounts:
  - {name: apilb-config, mountPath: /var/run/apilb/config, readOnly: true}
  - {name: apilb-state, mountPath: /var/run/apilb/state}
  - {name: apilb-serviceaccount, mountPath: /var/run/apilb/serviceaccount}
volumes:
- name: apilb-config
  projected:
    sources:
    - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
    - serviceAccountToken: {audience: apilb, path: xds-token}
    - downwardAPI: {items: [{path: xds-ca.crt, fieldRef: {fieldPath: "metadata.annotations['apilb.apilb.github.io/xds-ca']"}}]}
- {name: apilb-state, emptyDir: {medium: Memory}}
- {name: apilb-serviceaccount, emptyDir: {medium: Memory}}
env:
- {name: KUBERNETES_SERVICE_HOST, value: 127.0.0.1}
- {name: KUBERNETES_SERVICE_PORT, value: {CEL: string(variables.port)}}
- {name: KUBERNETES_SERVICE_PORT_HTTPS, value: {CEL: string(variables.port)}}
mounts:
- {name: apilb-serviceaccount, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}

{{- /* xds-server's CA. Only certificates are taken, so that a key beside them never reaches a pod. */}}
{{- define "apilb.xdsCA" }}
{{- $data := dict }}
{{- if not .Values.inject.xdsCA }}
{{- $data = (lookup "v1" "Secret" .Release.Namespace .Values.tlsSecret).data | default dict }}
{{- end }}
{{- $text := .Values.inject.xdsCA | default (get $data "ca.crt" | default (get $data "tls.crt") | b64dec) | replace "\r" "" }}
{{- range regexFindAll "-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----" $text -1 }}
{{- printf "%s\n" . }}
{{- else }}
{{- fail (printf "inject.xdsCA: the sidecars need xds-server's CA: give it with --set-file inject.xdsCA=FILE, or set inject.enabled once the Secret %s exists" .Values.tlsSecret) }}
{{- end }}
{{- end }}
