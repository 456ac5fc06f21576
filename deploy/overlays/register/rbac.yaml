apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apilb-register
  namespace: apilb-system
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apilb-register
  namespace: apilb-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apilb-register}
subjects:
- {kind: User, name: "apilb:register", apiGroup: rbac.authorization.k8s.io}
