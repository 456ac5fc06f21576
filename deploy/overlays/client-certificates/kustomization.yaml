# Envoy cannot send a token. This also lets in any client with a certificate from the cluster's CA.
# For another CA, name a ConfigMap of your own that has the key ca.crt.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../base
patches:
- target: {kind: Deployment, name: xds-server}
  patch: |
    - op: add
      path: /spec/template/spec/containers/0/args/-
      value: --client-ca-file=/etc/apilb/client-ca/ca.crt
    - op: add
      path: /spec/template/spec/containers/0/volumeMounts/-
      value: {name: client-ca, mountPath: /etc/apilb/client-ca, readOnly: true}
    - op: add
      path: /spec/template/spec/volumes/-
      value: {name: client-ca, configMap: {name: kube-root-ca.crt}}
