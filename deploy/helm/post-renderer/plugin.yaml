# Helm 4 runs a post-renderer only as a plugin. This one is the apilb on your PATH, so the flags are those of Helm 3.
apiVersion: v1
type: postrenderer/v1
name: apilb
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
  - command: apilb
