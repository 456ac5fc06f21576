package transport

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// source is where an answer comes from. That decides what it says of its server, and whether another may be asked.
// It is zero if there is no answer.
type source uint8

const (
	// ownStorage answers are final. Unless they are from a watch cache, they show that the server's etcd works.
	ownStorage source = iota + 1
	// anyServer would give the answer. It is a webhook's, a pod's or an aggregated API's, or touched no storage.
	anyServer
	// ownCaches make a refusal one server's opinion: it may lag, or be of another version.
	ownCaches
	// ownLoad makes a server turn a request away unread, as does its shutdown.
	ownLoad
	// unclear is a 5xx, which may be the server's storage or anything behind it. A ping tells.
	unclear
)

// decided reports whether a server has dealt with the request, for good or ill.
func (o outcome) decided() bool {
	return o.source == ownStorage || o.source == anyServer || o.source == ownCaches
}

// perServer is a header that each apiserver adds to an answer, so that an aggregated API's has it twice.
const perServer = "X-Kubernetes-Pf-Flowschema-Uid"

// sourceOf sorts an answer. It needs the start of an error's body.
func (r *request) sourceOf(resp *http.Response, body []byte) source {
	status := resp.StatusCode
	switch {
	case r.proxied(), len(resp.Header[perServer]) > 1, bytes.Contains(body, []byte("admission webhook ")) && status < http.StatusInternalServerError:
		return anyServer
	case status >= http.StatusInternalServerError:
		return unclear
	case status == http.StatusTooManyRequests && r.subresource != "eviction" && statusOf(resp, body).Code == 0:
		// The filters that shed load answer in plain text. A Status is from a handler, such as a cache that is starting.
		return ownLoad
	case status == http.StatusForbidden && r.class == classOnce && !bytes.Contains(body, []byte("forbidden: User ")):
		// It is admission's, and not the authorizer's. It depends on the object, and may follow an effect.
		return anyServer
	case status == http.StatusUnauthorized, status == http.StatusForbidden, status == http.StatusNotFound && !namesAnObject(statusOf(resp, body)):
		return ownCaches
	case status < http.StatusBadRequest, status == http.StatusNotFound, status == http.StatusConflict:
		return ownStorage
	}
	return anyServer
}

// statusOf returns the zero value if the body is no Status.
func statusOf(resp *http.Response, body []byte) (status metav1.Status) {
	if format := formatOf(resp); format == nil || format.Decode(body, &status) != nil {
		return metav1.Status{}
	}
	return status
}

func namesAnObject(status metav1.Status) bool {
	return status.Details != nil && status.Details.Name != ""
}

// ownAnswer is an error that the balancer gives in a server's place. A watch gets a 410 as a server would send it, in an event.
func (c *call) ownAnswer(code int32, reason metav1.StatusReason, message string) outcome {
	status := &metav1.Status{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"},
		Status:   metav1.StatusFailure, Code: code, Reason: reason, Message: "apilb: " + message,
	}
	body, err := json.Marshal(status)
	if err != nil {
		return outcome{err: err}
	}
	if c.class == classWatch && code == http.StatusGone {
		code, body = http.StatusOK, []byte(`{"type":"ERROR","object":`+string(body)+"}\n")
	}
	header := http.Header{"Content-Type": {"application/json"}}
	if code == http.StatusServiceUnavailable {
		header.Set("Retry-After", "1")
	}
	return outcome{resp: &http.Response{
		Status: http.StatusText(int(code)), StatusCode: int(code), Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Request: c.req,
		Header: header, ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
	}}
}
