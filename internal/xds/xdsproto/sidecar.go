package xdsproto

// An endpoint that Envoy should close its connections to has LeaveKey in its filter metadata, under SidecarMetadata.
// Generated bootstraps name both, so they never change.
const (
	SidecarMetadata = "apilb.sidecar"
	LeaveKey        = "leave"
)
