# The pods wait for a Secret named xds-server-tls; see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- namespace.yaml
- rbac.yaml
- flowschema.yaml
- xds-server.yaml
labels:
- pairs:
    app.kubernetes.io/part-of: apilb
