#!/bin/sh
# Compiles the three programs into the folder $1, as they are released: static and stripped. Run it in the repository's top folder.
# $VERSION, such as v1.2.3, is what they report. Without it they report the tag or the commit that Go finds.
set -eu
# The tag leaves out gRPC's debug pages, which nothing serves, and the template engine with them.
CGO_ENABLED=0 exec go build -trimpath -tags grpcnotrace -o "$1/" \
	-ldflags "-s -w -X github.com/apilb/apilb/internal/program/version.release=${VERSION:-}" ./cmd/...
