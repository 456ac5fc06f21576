// Package version says which build this is.
package version

import "runtime/debug"

// release is set by the linker in a release build.
var release string

// String returns the release, or else the version that the Go tool recorded.
func String() string {
	if release != "" {
		return release
	}
	if info, found := debug.ReadBuildInfo(); found && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
