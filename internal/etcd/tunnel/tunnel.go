// Package tunnel opens a connection to a pod's port through an apiserver.
package tunnel

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/httpstream"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
)

// Dial forwards a port over WebSocket, or over SPDY if the apiserver or a proxy
// before it refuses that. Deadlines work on the connection, and closing it
// closes the tunnel. ctx bounds only the dial.
func Dial(ctx context.Context, config *rest.Config, namespace, pod string, port int) (net.Conn, error) {
	type result struct {
		conn net.Conn
		err  error
	}
	// client-go's dialers take no context, and do not all give up with their request's.
	done := make(chan result)
	go func() {
		conn, err := dial(ctx, config, namespace, pod, port)
		select {
		case done <- result{conn, err}:
		case <-ctx.Done():
			if conn != nil {
				conn.Close()
			}
		}
	}()
	r := result{}
	select {
	case r = <-done:
	case <-ctx.Done():
		r.err = fmt.Errorf("the apiserver did not open the tunnel: %w", ctx.Err())
	}
	if r.err != nil {
		return nil, fmt.Errorf("port-forward to pod %s/%s: %w", namespace, pod, r.err)
	}
	return r.conn, nil
}

func dial(ctx context.Context, config *rest.Config, namespace, pod string, port int) (net.Conn, error) {
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return withContext{ctx, next} })
	base, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	target := base.JoinPath("/api/v1/namespaces", url.PathEscape(namespace), "pods", url.PathEscape(pod), "portforward")
	if target, err = url.Parse(target.String()); err != nil {
		return nil, err
	}
	overWebSocket, err := portforward.NewSPDYOverWebsocketDialer(target, config)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(config)
	if err != nil {
		return nil, err
	}
	overSPDY := spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, target)
	session, _, err := portforward.NewFallbackDialer(overWebSocket, overSPDY, func(err error) bool {
		// From 0.36 on, client-go's error has the same words but a type in a module that older ones lack.
		return strings.Contains(err.Error(), "unable to upgrade streaming request") || httpstream.IsHTTPSProxyError(err)
	}).Dial(portforward.PortForwardProtocolV1Name)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { session.Close() })()
	conn, err := open(session, port)
	if err != nil {
		session.Close()
	}
	return conn, err
}

type withContext struct {
	ctx  context.Context
	next http.RoundTripper
}

func (w withContext) RoundTrip(req *http.Request) (*http.Response, error) {
	return w.next.RoundTrip(req.WithContext(w.ctx))
}

// conn is one end of a pipe, which gives it the deadlines that a SPDY stream lacks.
type conn struct {
	net.Conn
	// problem is what the kubelet said went wrong.
	problem atomic.Pointer[error]
}

func open(session httpstream.Connection, port int) (net.Conn, error) {
	create := func(kind string) (httpstream.Stream, error) {
		headers := http.Header{}
		headers.Set(corev1.StreamType, kind)
		headers.Set(corev1.PortHeader, strconv.Itoa(port))
		headers.Set(corev1.PortForwardRequestIDHeader, "0")
		return session.CreateStream(headers)
	}
	problems, err := create(corev1.StreamTypeError)
	if err != nil {
		return nil, err
	}
	// Only the other end writes to it.
	problems.Close()
	data, err := create(corev1.StreamTypeData)
	if err != nil {
		return nil, err
	}

	near, far := net.Pipe()
	c := &conn{Conn: near}
	explained := make(chan struct{})
	go func() {
		defer close(explained)
		if text, _ := io.ReadAll(io.LimitReader(problems, 4<<10)); len(text) > 0 {
			c.problem.Store(new(fmt.Errorf("the kubelet says: %s", text)))
			far.Close()
		}
	}()
	go func() {
		_, _ = io.Copy(data, far)
		// A reset drops unread data, which would block the session's Close.
		_ = data.Reset()
		_ = problems.Reset()
		session.Close()
	}()
	go func() {
		_, _ = io.Copy(far, data)
		select {
		case <-explained:
		case <-time.After(100 * time.Millisecond):
		}
		far.Close()
	}()
	return c, nil
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	return n, c.explain(err)
}

func (c *conn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	return n, c.explain(err)
}

func (c *conn) explain(err error) error {
	if problem := c.problem.Load(); err != nil && problem != nil {
		return *problem
	}
	return err
}
