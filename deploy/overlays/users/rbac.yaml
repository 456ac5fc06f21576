# Lets every user learn the apiservers' addresses, for "apilb kubeconfig" and "apilb run".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apilb-user
  namespace: default
rules:
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apilb-user
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apilb-user}
subjects:
- {kind: Group, name: "system:authenticated", apiGroup: rbac.authorization.k8s.io}
