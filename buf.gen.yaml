version: v2
plugins:
  - local: protoc-gen-go
    out: proto
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: proto
    opt:
      - module=github.com/apilb/apilb/proto
      - Mapilb/v1/status.proto=github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc;apilbv1grpc
