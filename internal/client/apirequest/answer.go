package apirequest

import (
	"net/http"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/wire"
)

// Source is where an answer comes from. That decides what it says of its server, and whether another may be asked.
// It is zero if there is no answer.
type Source uint8

const (
	// OwnStorage answers are final. Unless they are from a watch cache, they show that the server's etcd works.
	OwnStorage Source = iota + 1
	// AnyServer would give the answer. It is a pod's or an aggregated API's, or touched no storage.
	AnyServer
	// Admission denied the request, with a status of its own choice. That is final: a server that cannot reach a fail-open webhook would admit it.
	Admission
	// OwnCaches make a denial one server's alone: it may lag, or be of another version.
	OwnCaches
	// OwnLoad makes a server turn a request away unread, as does its shutdown.
	OwnLoad
	// Unclear is a 5xx, which may be the server's storage or anything behind it. A ping tells.
	Unclear
)

// perServer is a header that each apiserver adds to an answer, so that an aggregated API's has it twice.
const perServer = "X-Kubernetes-Pf-Flowschema-Uid"

// SourceOf sorts an answer. It needs the body of an error.
func (r *Request) SourceOf(resp *http.Response, body []byte) Source {
	code := resp.StatusCode
	var status metav1.Status
	if format := FormatOf(resp.Header); code >= http.StatusBadRequest && format != nil && format.Decode(body, &status) != nil {
		status = metav1.Status{}
	}
	namesObject := status.Details != nil && status.Details.Name != ""
	switch {
	case r.Proxied():
		return AnyServer
	case strings.HasPrefix(status.Message, `admission webhook "`), strings.Contains(status.Message, "forbidden: ValidatingAdmissionPolicy '"):
		return Admission
	case len(resp.Header[perServer]) > 1:
		return AnyServer
	case code >= http.StatusInternalServerError:
		return Unclear
	case code == http.StatusTooManyRequests && r.Subresource != "eviction" && status.Code == 0:
		// The filters that shed load answer in plain text. A Status is from a handler, such as a cache that is starting.
		return OwnLoad
	case code >= http.StatusBadRequest && r.Connects():
		return AnyServer
	case code == http.StatusForbidden && r.Class == Write && !strings.Contains(status.Message, "forbidden: User "):
		// It is admission's, and not the authorizer's. It depends on the object, and may follow an effect.
		return Admission
	case code == http.StatusUnauthorized, code == http.StatusForbidden, code == http.StatusNotFound && !namesObject:
		return OwnCaches
	case code < http.StatusBadRequest, code == http.StatusNotFound, code == http.StatusConflict:
		return OwnStorage
	}
	return AnyServer
}

// FormatOf returns nil if a body cannot be looked into, as when the caller asked for compression itself.
func FormatOf(header http.Header) wire.Format {
	if header.Get("Content-Encoding") != "" {
		return nil
	}
	return wire.For(header.Get("Content-Type"))
}

// Stage is one of the things that a server decides from its own caches, in the order that it does.
type Stage uint8

// These answer 401, 403 and 404.
const (
	Authentication Stage = iota
	Authorization
	Routing
	// Stages is their number, and stands for a request that passed them all.
	Stages
)

// DeniedAt returns the stage that gives an answer from OwnCaches.
func DeniedAt(code int) Stage {
	switch code {
	case http.StatusUnauthorized:
		return Authentication
	case http.StatusForbidden:
		return Authorization
	}
	return Routing
}
