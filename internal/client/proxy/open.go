package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/apilb/apilb/internal/endpoint/trust"
)

var errClient = errors.New("the client went away, or does not speak TLS")

// open dials the link's server, sends it the hello and passes on the start of
// its answer.
func (l *link) open(ctx context.Context, hello []byte, timeout time.Duration) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l.abort = cancel
	l.server.BeginConnection(l)
	defer func() {
		if err == nil {
			return
		}
		l.server.End(l)
		if l.upstream != nil {
			reset(l.upstream)
		}
		if ctx.Err() == nil && !errors.Is(err, errClient) {
			// One client's odd hello must not cost the others their connections.
			l.server.Failed(trust.Fault(err, l.upstream == nil), err.Error())
		}
	}()

	dialing, done := context.WithTimeout(context.WithValue(ctx, forClient{}, true), answerTimeout)
	defer done()
	conn, err := l.proxy.Dial(dialing, "tcp", l.server.Target().HostPort)
	if err != nil {
		return err
	}
	l.upstream = conn.(halfCloser)
	stop := context.AfterFunc(ctx, func() { reset(conn) })
	defer stop()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	first := make([]byte, 1)
	if _, err = conn.Write(hello); err == nil {
		_, err = io.ReadFull(conn, first)
	}
	if err != nil {
		return fmt.Errorf("no answer to a TLS hello: %w", err)
	}
	l.server.Served(false)
	l.mu.Lock()
	defer l.mu.Unlock()
	if !stop() {
		return ctx.Err()
	}
	l.abort = nil
	if _, err := l.client.Write(first); err != nil {
		return errClient
	}
	return conn.SetDeadline(time.Time{})
}
