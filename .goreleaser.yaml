version: 2
project_name: apilb
builds:
- &build
  id: apilb
  main: ./cmd/apilb
  binary: apilb
  env: [CGO_ENABLED=0]
  goos: [linux, darwin]
  goarch: [amd64, arm64]
  flags: [-trimpath]
  # It leaves out gRPC's debug pages, which nothing serves, and the template engine with them.
  tags: [grpcnotrace]
  ldflags: ["-s -w -X github.com/apilb/apilb/internal/program/version.release=v{{ .Version }}"]
- <<: *build
  id: xds-server
  main: ./cmd/xds-server
  binary: xds-server
- <<: *build
  id: apilb-proxy
  main: ./cmd/apilb-proxy
  binary: apilb-proxy
archives:
- name_template: "apilb_{{ .Os }}_{{ .Arch }}"
  files: [LICENSE, README.md]
checksum:
  name_template: checksums.txt
