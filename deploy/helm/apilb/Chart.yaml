apiVersion: v2
name: apilb
description: The xDS server that steers Kubernetes clients across healthy apiservers
type: application
version: 0.2.0
appVersion: v0.1.0
kubeVersion: ">=1.33.0-0"
