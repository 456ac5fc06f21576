package transport

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/wire"
)

// frame is one whole event, or the error that ended a leg.
type frame struct {
	wire.Event
	data []byte
	err  error
}

// cannotResume reports a server's answer that it lacks the version asked for.
// It comes after the 200, as the first event. Another server may have it.
func (f frame) cannotResume() bool {
	return f.Type == "ERROR" && (f.Code == http.StatusGone || f.Code == http.StatusGatewayTimeout)
}

// leg is the part of a watch that one server serves.
type leg struct {
	attempt *attempt
	// conn is nil if the transport does not tell, or if no other request can share it.
	conn   net.Conn
	frames chan frame
	// peeked is a frame that was taken from the channel and not yet handled.
	peeked  *frame
	started bool
	// stop ends the leg. It may be called again.
	stop func()
}

// newRace returns a race to open the watch on a server that skip does not report.
func (w *watchBody) newRace(query url.Values, skip func(*pool.Server) bool) *race {
	return &race{
		call: w.call, ctx: w.ctx, kind: w.kind(query.Get("resourceVersion") == ""), skip: skip,
		try: func(a *attempt, _ bool) outcome { return a.open(query) },
	}
}

// startLeg reads the response's events until the leg is stopped or the watch is closed.
func (w *watchBody) startLeg(out outcome) *leg {
	a, body, format := out.attempt, out.resp.Body, w.format
	ctx, cancel := context.WithCancel(w.ctx)
	l := &leg{attempt: a, frames: make(chan frame, 1), stop: func() { cancel(); a.end() }}
	if out.resp.ProtoMajor == 2 {
		l.conn = a.connection()
	}
	a.via.hear(l.conn)
	a.onChange(w.signal)
	go func() {
		defer body.Close()
		defer a.server.End(a)
		next := format.Frames(bufio.NewReader(body))
		for {
			var f frame
			if f.data, f.err = next(); f.err == nil {
				f.Event = format.Event(f.data)
				a.server.Heard()
				a.via.hear(l.conn)
			} else if !errors.Is(f.err, io.EOF) && !errors.Is(f.err, wire.ErrEventTooLarge) {
				a.report(f.err)
			}
			select {
			case l.frames <- f:
			case <-ctx.Done():
				return
			}
			if f.err != nil {
				return
			}
		}
	}()
	return l
}
