{{- if (.Values.certManager).enabled }}
{{- $issuer := .Values.certManager.issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "kind" "Issuer" "name" "apilb-ca" }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: apilb-self-signed
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: apilb-ca
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  isCA: true
  commonName: apilb-ca
  secretName: apilb-ca
  # Clients hold copies of this CA, so it lasts ten years, and keeps its key when it is renewed.
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: apilb-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: apilb-ca
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  ca: {secretName: apilb-ca}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: xds-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "apilb.labels" (list . dict) }}
spec:
  secretName: {{ quote .Values.tlsSecret }}
  commonName: xds-server
  dnsNames: {{ prepend (.Values.certManager.dnsNames | default list) (printf "xds-server.%s.svc" .Release.Namespace) | toJson }}
  {{- with .Values.certManager.ipAddresses }}
  ipAddresses: {{ toJson . }}
  {{- end }}
  usages: [digital signature, key encipherment, server auth]
  issuerRef: {{ toJson $issuer }}
{{- end }}
