# A template for krew-release-bot, which fills in the tag and the checksums.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: apilb
spec:
  version: {{ .TagName }}
  homepage: https://github.com/apilb/apilb
  shortDescription: Inspect, drain and fail over between apiservers
  description: |
    Shows the health and load of a cluster's apiservers, drains one before an
    upgrade, and runs any command with failover between them.
  platforms:
  - selector:
      matchLabels: {os: linux, arch: amd64}
    {{addURIAndSha "https://github.com/apilb/apilb/releases/download/{{ .TagName }}/apilb_linux_amd64.tar.gz" .TagName }}
    bin: apilb
  - selector:
      matchLabels: {os: linux, arch: arm64}
    {{addURIAndSha "https://github.com/apilb/apilb/releases/download/{{ .TagName }}/apilb_linux_arm64.tar.gz" .TagName }}
    bin: apilb
  - selector:
      matchLabels: {os: darwin, arch: amd64}
    {{addURIAndSha "https://github.com/apilb/apilb/releases/download/{{ .TagName }}/apilb_darwin_amd64.tar.gz" .TagName }}
    bin: apilb
  - selector:
      matchLabels: {os: darwin, arch: arm64}
    {{addURIAndSha "https://github.com/apilb/apilb/releases/download/{{ .TagName }}/apilb_darwin_arm64.tar.gz" .TagName }}
    bin: apilb
