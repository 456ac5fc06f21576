# The User is for static pods, which cannot have a ServiceAccount.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: xds-server
  namespace: apilb-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apilb-xds-server
rules:
# For local affinity.
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
# For checking that each apiserver reaches the aggregated APIs.
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, watch]}
# For --token-audience.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
# For asking whether a caller may see the clients and the history.
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
# For comparing the apiservers' public ServiceAccount keys. Every ServiceAccount may read them already.
- {nonResourceURLs: [/openid/v1/jwks], verbs: [get]}
# For telling when an apiserver's process started, so that apilb roll knows a new one.
- {nonResourceURLs: [/metrics/slis], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apilb-xds-server
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: apilb-xds-server}
subjects:
- {kind: ServiceAccount, name: xds-server, namespace: apilb-system}
- {kind: User, name: "apilb:xds-server", apiGroup: rbac.authorization.k8s.io}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apilb-xds-server
  namespace: default
rules:
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apilb-xds-server
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apilb-xds-server}
subjects:
- {kind: ServiceAccount, name: xds-server, namespace: apilb-system}
- {kind: User, name: "apilb:xds-server", apiGroup: rbac.authorization.k8s.io}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apilb-xds-server
  namespace: apilb-system
rules:
- {apiGroups: [""], resources: [configmaps], resourceNames: [apilb-policy], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apilb-xds-server
  namespace: apilb-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apilb-xds-server}
subjects:
- {kind: ServiceAccount, name: xds-server, namespace: apilb-system}
- {kind: User, name: "apilb:xds-server", apiGroup: rbac.authorization.k8s.io}
---
# Bind this to those who may see xds-server's clients, history and status page. No client needs it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apilb-status
rules:
- {nonResourceURLs: [/apilb/status], verbs: [get]}
---
# No pod runs as this account. An operator makes a token for it with "kubectl create token --audience apilb".
apiVersion: v1
kind: ServiceAccount
metadata:
  name: apilb-status
  namespace: apilb-system
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apilb-status
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: apilb-status}
subjects:
- {kind: ServiceAccount, name: apilb-status, namespace: apilb-system}
