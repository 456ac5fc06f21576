package transport

import (
	"bufio"
	"context"
	"errors"
	"io"
	"time"

	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/client/wire"
)

// legBuffer is small, since each watch keeps one while it waits, and net/http has its own beneath.
const legBuffer = 1 << 10

// frame is one whole event, or the error that ended a leg.
type frame struct {
	wire.Event
	data  []byte
	err   error
	ended retry.Outcome
}

func nextFrame(format wire.Format, next func() ([]byte, error)) frame {
	data, err := next()
	switch {
	case err == nil:
		return frame{Event: format.Event(data), data: data}
	case errors.Is(err, io.EOF):
		return frame{err: err, ended: retry.Succeeded}
	default:
		return frame{err: err, ended: retry.Lost}
	}
}

// leg implements watch.Leg.
type leg struct {
	attempt *attempt
	frames  chan frame
	stop    func()
}

// startLeg reads the response's events until the leg is stopped or ctx ends.
func startLeg(ctx context.Context, r reply, format wire.Format) *leg {
	ctx, cancel := context.WithCancel(ctx)
	l, body := &leg{attempt: r.attempt, frames: make(chan frame, 1)}, r.resp.Body.(*attemptBody)
	l.stop = func() {
		cancel()
		l.attempt.end()
	}
	l.attempt.conn.Load().hear()
	go func() {
		defer body.Close()
		next := format.Frames(bufio.NewReaderSize(body, legBuffer))
		for {
			f := nextFrame(format, next)
			if f.err != nil && body.broke != retry.Running {
				f.ended = body.broke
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

func (l *leg) Server() session.Server { return l.attempt.server }

// Heard is zero over HTTP/1.1, and with so many streams that a connection may have no room for a ping.
func (l *leg) Heard() time.Time {
	if conn := l.attempt.conn.Load(); conn != nil && conn.shared && l.attempt.path.streams.Load() < connectionStreams {
		return *conn.heard.Load()
	}
	return time.Time{}
}

func (l *leg) Pending() bool { return len(l.frames) > 0 }
