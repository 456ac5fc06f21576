apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apilb-write-endpoints
  namespace: default
rules:
- {apiGroups: [""], resources: [services], resourceNames: [kubernetes], verbs: [get]}
- {apiGroups: [""], resources: [endpoints], resourceNames: [kubernetes], verbs: [get, update]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get, update]}
# RBAC cannot limit create to one name.
- {apiGroups: [""], resources: [endpoints], verbs: [create]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apilb-write-endpoints
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apilb-write-endpoints}
subjects:
- {kind: ServiceAccount, name: xds-server, namespace: apilb-system}
- {kind: User, name: "apilb:xds-server", apiGroup: rbac.authorization.k8s.io}
