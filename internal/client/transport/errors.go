package transport

import (
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ReasonOutcomeUnknown is the reason of the Status with which apilb proxy and apilb run report an OutcomeUnknownError.
const ReasonOutcomeUnknown metav1.StatusReason = "OutcomeUnknown"

// ErrTooOld starts the error of a request that was not sent, because of Options.MinVersion.
var ErrTooOld = errors.New("apilb: not sending")

// ErrHeld starts the error of a write that would have overtaken one whose outcome is unknown.
var ErrHeld = errors.New("apilb: not sent, since an earlier write to the same object may still be applied")

// OutcomeUnknownError ends a write whose server failed after the write may have
// been sent. It may or may not have been applied, and no other server could settle that.
type OutcomeUnknownError struct {
	// Method is the request's HTTP method.
	Method string
	// Server is the host and port that it was sent to.
	Server string
	// Err is how the server failed.
	Err error
}

// Error names the server and the cause, and says what to do.
func (e *OutcomeUnknownError) Error() string {
	return fmt.Sprintf("outcome unknown: apiserver %s failed during a %s, which may or may not have been applied; "+
		"read the object before trying again: %v", e.Server, e.Method, e.Err)
}

// Unwrap returns Err.
func (e *OutcomeUnknownError) Unwrap() error { return e.Err }

// IsOutcomeUnknown reports whether err is or wraps an *OutcomeUnknownError, or a Status with ReasonOutcomeUnknown.
func IsOutcomeUnknown(err error) bool {
	_, is := errors.AsType[*OutcomeUnknownError](err)
	return is || apierrors.ReasonForError(err) == ReasonOutcomeUnknown
}
