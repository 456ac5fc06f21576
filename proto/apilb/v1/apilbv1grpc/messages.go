// Package apilbv1grpc is the gRPC code of apilb.v1, apart so that the messages need no gRPC.
package apilbv1grpc

import apilbv1 "github.com/apilb/apilb/proto/apilb/v1"

// The generator takes a service's messages to be in its own package.
type (
	// GetStatusRequest is the argument of GetStatus.
	GetStatusRequest = apilbv1.GetStatusRequest
	// GetStatusResponse is its result.
	GetStatusResponse = apilbv1.GetStatusResponse
)
