package gateway

import (
	"encoding/json"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/transport"
)

// Refuse answers as an apiserver would, so that the caller shows the message.
func Refuse(w http.ResponseWriter, code int32, err error) {
	status := metav1.Status{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure, Code: code, Message: err.Error()}
	switch {
	case transport.IsOutcomeUnknown(err):
		status.Reason = transport.ReasonOutcomeUnknown
	case code == http.StatusUnauthorized:
		status.Reason = metav1.StatusReasonUnauthorized
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(code))
	_ = json.NewEncoder(w).Encode(status) // The caller has gone.
}

// fail answers a request that no apiserver did, so that client-go does as it would
// have with the error itself. It repeats a request only if the answer has a Retry-After.
func fail(w http.ResponseWriter, r *apirequest.Request, err error) {
	code := int32(http.StatusBadGateway)
	switch {
	case transport.IsOutcomeUnknown(err):
	case r.Class == apirequest.Watch:
		// After any other status a reflector would list again.
		code = http.StatusTooManyRequests
	case r.Method == http.MethodGet && (utilnet.IsConnectionReset(err) || utilnet.IsProbableEOF(err) || utilnet.IsHTTP2ConnectionLost(err)):
		w.Header().Set("Retry-After", "1")
	}
	Refuse(w, code, err)
}
