// Package deploy gives apilb node the files of this folder that it installs. It is no part of the Go API.
package deploy

import "embed"

// Files has the systemd units, and what xds-server needs in the cluster.
//
//go:embed systemd base/namespace.yaml base/rbac.yaml base/flowschema.yaml
var Files embed.FS
