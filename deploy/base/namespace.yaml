apiVersion: v1
kind: Namespace
metadata:
  name: apilb-system
  labels:
    app.kubernetes.io/name: apilb
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
