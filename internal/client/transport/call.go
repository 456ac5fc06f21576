package transport

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
)

// call is one request from client-go. It implements session.Servers.
type call struct {
	*roundTripper
	apirequest.Request
	req  *http.Request
	body requestBody
	// stream identifies a watch, or this caller's discovery, to the picker.
	stream uint64
	// wake tells a watch that there is something new to look at. It is nil for other calls.
	wake chan struct{}
}

func (rt *roundTripper) newCall(req *http.Request, path string) *call {
	c := &call{roundTripper: rt, req: req, body: requestBody{req: req}, Request: apirequest.Classify(req, path)}
	switch {
	case rt.upgrader:
		c.Class = apirequest.Write
	case c.Class == apirequest.Watch:
		c.stream, c.wake = random(), make(chan struct{}, 1)
	case c.Discovery():
		// One server answers, so that a resource that was listed stays so.
		c.stream = rt.balancer.discovery
	}
	return c
}

// reply is the end of an attempt, or of a call. It has a response or an error.
type reply struct {
	retry.Ending
	resp   *http.Response
	err    error
	source apirequest.Source
	// head is the start of the response's body, if that has been read, and whole whether it is all.
	head  []byte
	whole bool
	// attempt is nil if no server gave the reply.
	attempt *attempt
}

// code is the response's status, or zero.
func (r reply) code() int {
	if r.resp == nil {
		return 0
	}
	return r.resp.StatusCode
}

func (r reply) content() apirequest.Body {
	if !r.whole {
		return apirequest.Body{}
	}
	return apirequest.Body{Format: apirequest.FormatOf(r.resp.Header), Data: r.head}
}

// discard lets go of a reply that the caller will not get.
func (r reply) discard() {
	if r.resp != nil {
		r.resp.Body.Close()
	}
}

func (c *call) answer() reply {
	defer c.body.finish()
	if c.Class == apirequest.Write {
		return c.write()
	}
	var lost bool
	var plan session.Read
	c.warmFirst()
	c.balancer.locked(func(now time.Time) {
		lost, plan = c.balancer.session.AsksLostVersion(now, &c.Request), c.balancer.session.PlanRead(now, &c.Request)
	})
	switch {
	case lost:
		return c.gone()
	case c.Class == apirequest.Watch:
		return c.watch(plan)
	default:
		return c.read(plan)
	}
}

// Pick implements session.Servers.
func (c *call) Pick(skip func(session.Server) bool) session.Server {
	s := c.balancer.pool.Pick(pool.Choice{Resource: c.Resource, Stream: c.stream, Skip: func(s *pool.Server) bool {
		return !c.route.Reaches(s.Target()) || skip(s)
	}})
	if s == nil {
		return nil
	}
	return s
}

// All implements session.Servers.
func (c *call) All() (reached []session.Server) {
	for _, s := range c.balancer.pool.Servers() {
		if c.route.Reaches(s.Target()) {
			reached = append(reached, s)
		}
	}
	return reached
}

// Several implements session.Servers.
func (c *call) Several() bool { return c.balancer.pool.Len() > 1 }

// pooled returns a server that the rules were given by a call.
func pooled(s session.Server) *pool.Server { return s.(*pool.Server) }

// givenUp reports whether the caller no longer wants an answer.
func (c *call) givenUp() bool {
	select {
	case <-c.req.Cancel: //nolint:staticcheck // http.Client's Timeout may close it before the context ends.
		return true
	default:
		return c.req.Context().Err() != nil
	}
}

func (c *call) signal() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// gone is the answer after which a reflector lists afresh.
func (c *call) gone() reply {
	return c.ownAnswer(http.StatusGone, metav1.StatusReasonExpired, "etcd is behind this resource version, as after a restore; list again without it")
}

// ownAnswer is an error that the balancer gives in a server's place. A watch gets a 410 as a server would send it, in an event.
func (c *call) ownAnswer(code int32, reason metav1.StatusReason, message string) reply {
	body, err := json.Marshal(&metav1.Status{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"},
		Status:   metav1.StatusFailure, Code: code, Reason: reason, Message: "apilb: " + message,
	})
	if err != nil {
		return reply{err: err}
	}
	if c.Class == apirequest.Watch && code == http.StatusGone {
		code, body = http.StatusOK, []byte(`{"type":"ERROR","object":`+string(body)+"}\n")
	}
	header := http.Header{"Content-Type": {"application/json"}}
	if code == http.StatusServiceUnavailable {
		header.Set("Retry-After", "1")
	}
	return reply{resp: &http.Response{
		Status: http.StatusText(int(code)), StatusCode: int(code), Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Request: c.req,
		Header: header, ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
	}}
}
