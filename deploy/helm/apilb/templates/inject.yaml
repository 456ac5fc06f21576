{{- if (.Values.inject).enabled }}
{{- $version := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" .) }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if not $version }}
{{- fail "inject.enabled: this cluster does not serve MutatingAdmissionPolicy: turn it on as docs/pods.md says, or use apilb inject. helm template needs --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" }}
{{- end }}
{{- $prefix := "apilb.apilb.github.io/" }}
{{- $sidecar := include "apilb.sidecar" . | fromYaml }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: apilb-inject
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  # A pod with no sidecar still works, so an error here must not stop it.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector:
      matchLabels: { {{- $prefix }}inject: enabled}
    objectSelector:
      matchExpressions: [{key: app.kubernetes.io/name, operator: NotIn, values: [xds-server]}]
  matchConditions:
  - name: not-opted-out
    expression: object.metadata.?annotations[?"{{ $prefix }}inject"].orValue("enabled") == "enabled"
  - name: not-injected
    expression: '!object.metadata.?annotations[?"{{ $prefix }}sidecar"].hasValue()'
  - name: not-a-mirror-pod
    expression: '!object.metadata.?annotations[?"kubernetes.io/config.mirror"].hasValue()'
  - name: has-a-token
    expression: object.spec.?automountServiceAccountToken.orValue(true) != false
  - name: not-on-windows
    expression: object.spec.?os.?name.orValue("") != "windows" && object.spec.?nodeSelector[?"kubernetes.io/os"].orValue("") != "windows"
  - name: has-ports-of-its-own
    expression: '!object.spec.?hostNetwork.orValue(false) || object.metadata.?annotations[?"{{ $prefix }}port"].hasValue()'
  variables:
  - name: port
    expression: int(object.metadata.?annotations[?"{{ $prefix }}port"].orValue("7445"))
  - name: probeHost
    expression: 'object.spec.?hostNetwork.orValue(false) ? "127.0.0.1" : ""'
  - name: skipped
    expression: object.metadata.?annotations[?"{{ $prefix }}skip-containers"].orValue("").split(",").map(name, name.trim())
  - name: containers
    expression: >-
      object.spec.?initContainers.orValue([]).transformList(i, c, {"path": dyn("/spec/initContainers/" + string(i)), "spec": dyn(c)}) +
      object.spec.containers.transformList(i, c, {"path": dyn("/spec/containers/" + string(i)), "spec": dyn(c)})
  # The ServiceAccount plugin has run. A client has the token that it mounted, and no variables or mounts of its own for the apiserver.
  - name: clients
    expression: >-
      variables.containers.filter(c,
        !(c.spec.name in variables.skipped) &&
        !c.spec.?env.orValue([]).exists(e, e.name in ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "KUBERNETES_SERVICE_PORT_HTTPS"]) &&
        c.spec.?volumeMounts.orValue([]).filter(m, m.mountPath.matches("^(/var)?/run/secrets/kubernetes[.]io/serviceaccount(/|$)"))
          .map(m, m.name.startsWith("kube-api-access-")) == [true])
  - name: fits
    expression: >-
      variables.port >= 1024 && variables.port <= 65534 &&
      !variables.containers.exists(c, c.spec.name == "apilb-proxy" ||
        c.spec.?ports.orValue([]).exists(p, p.containerPort == variables.port || p.containerPort == variables.port + 1)) &&
      !object.spec.?volumes.orValue([]).exists(v, v.name in ["apilb-config", "apilb-state", "apilb-serviceaccount"])
  # The plugin runs again after a mutation, and then mounts the token in the sidecar.
  # A patch inserts and removes, and never carries a part of the pod: Kubernetes 1.37 cannot turn one back into JSON.
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: |-
        !variables.fits || size(variables.clients) == 0 ? [] :
        variables.clients.filter(c, size(c.spec.?env.orValue([])) == 0).map(c, JSONPatch{op: "add", path: c.path + "/env", value: []}) +
        {{- range $i, $variable := $sidecar.env }}
        variables.clients.map(c, JSONPatch{op: "add", path: c.path + "/env/{{ $i }}", value: {{ include "apilb.cel" $variable }}}) +
        {{- end }}
        variables.clients.map(c, JSONPatch{op: "remove", path: c.path + "/volumeMounts/" +
          c.spec.volumeMounts.transformList(i, m, m.mountPath == "/var/run/secrets/kubernetes.io/serviceaccount", string(i))[0]}) +
        {{- range $i, $mount := $sidecar.mounts }}
        variables.clients.map(c, JSONPatch{op: "add", path: c.path + "/volumeMounts/{{ $i }}", value: {{ include "apilb.cel" $mount }}}) +
        {{- end }}
        (has(object.metadata.annotations) ? [] : [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}]) +
        (has(object.spec.initContainers) ? [] : [JSONPatch{op: "add", path: "/spec/initContainers", value: []}]) +
        [
          {{- range $i, $volume := $sidecar.volumes }}
          JSONPatch{op: "add", path: "/spec/volumes/{{ $i }}", value: {{ include "apilb.cel" $volume }}},
          {{- end }}
          JSONPatch{op: "add", path: "/spec/initContainers/0", value: {{ include "apilb.cel" $sidecar.container }}},
          JSONPatch{op: "add", path: "/metadata/annotations/" + jsonpatch.escapeKey("{{ $prefix }}sidecar"), value: "apilb-proxy"},
          JSONPatch{op: "add", path: "/metadata/annotations/" + jsonpatch.escapeKey("{{ $prefix }}xds-ca"), value: {{ include "apilb.xdsCA" . | toJson }}}
        ]
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: apilb-inject
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  policyName: apilb-inject
{{- end }}
