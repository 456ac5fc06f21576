package gateway

import (
	"encoding/json"
	"errors"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// Refuse answers as an apiserver would, so that the caller shows the message.
func Refuse(w http.ResponseWriter, code int32, err error) {
	status := metav1.Status{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure, Code: code, Message: err.Error()}
	switch {
	case transport.IsOutcomeUnknown(err):
		status.Reason = transport.ReasonOutcomeUnknown
	case code == http.StatusUnauthorized:
		status.Reason = metav1.StatusReasonUnauthorized
	case code == http.StatusTooManyRequests:
		status.Reason = metav1.StatusReasonTooManyRequests
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(code))
	_ = json.NewEncoder(w).Encode(status) // The caller has gone.
}

// fail answers a request that no apiserver did, so that the caller does as it would have with the error itself.
func (f *forwarder) fail(w http.ResponseWriter, r *apirequest.Request, err error) {
	code := int32(http.StatusBadGateway)
	switch {
	case transport.IsOutcomeUnknown(err):
		// fabric8 and kopf repeat any request after a 5xx or a broken connection. No client repeats this.
		code = http.StatusFailedDependency
	case r.Class == apirequest.Watch:
		// After any other status a reflector would list again.
		code = http.StatusTooManyRequests
	case r.NeedsBody() && !trust.BadCertificate(err) && !errors.Is(err, transport.ErrTooOld):
		// It was never sent. client-go's recorder drops an Event after any Status, and keeps it after a broken connection.
		// Those two causes need an operator, who needs their message.
		f.unsent(err)
		panic(http.ErrAbortHandler)
	case r.Method == http.MethodGet && (utilnet.IsConnectionReset(err) || utilnet.IsProbableEOF(err) || utilnet.IsHTTP2ConnectionLost(err)):
		// client-go repeats a request only if the answer has this.
		w.Header().Set("Retry-After", "1")
	}
	Refuse(w, code, err)
}
