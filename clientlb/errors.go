package clientlb

import "github.com/apilb/apilb/internal/client/transport"

// ReasonOutcomeUnknown is the reason of the Status with which apilb proxy and apilb run report an OutcomeUnknownError.
const ReasonOutcomeUnknown = transport.ReasonOutcomeUnknown

// OutcomeUnknownError ends a write whose server failed after the write may have
// been sent. It may or may not have been applied, and no other server could settle that.
//
// Its field Method is the request's HTTP method, Server is the host and port that
// it was sent to, and Err, which Unwrap returns, is how the server failed.
type OutcomeUnknownError = transport.OutcomeUnknownError

// IsOutcomeUnknown reports whether err is or wraps an *OutcomeUnknownError, or a Status with ReasonOutcomeUnknown.
// Read the object to learn what happened, or repeat the write if that is harmless.
//
// False does not prove that a write was not applied: the caller's own timeout
// or cancellation comes back as it does in plain client-go.
func IsOutcomeUnknown(err error) bool { return transport.IsOutcomeUnknown(err) }
