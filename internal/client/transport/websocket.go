package transport

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"reflect"
	"strings"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
)

const (
	// With translatedProtocol, an apiserver accepts an exec or attach before it dials the kubelet, and reports a failure on errorChannel.
	translatedProtocol = "v5.channel.k8s.io"
	errorChannel       = 3
	// dialReportTime is how long that report is waited for. Nothing tells of a dial that succeeded, so a command that prints nothing gets its input this much later.
	dialReportTime = detector.Quiet
	// upgradeFailure starts the error into which client-go's WebSocket upgrader turns a server's answer.
	upgradeFailure = "unable to upgrade streaming request: "
)

// findObstacle turns the server errors of a WebSocket, which do not come as a 5xx, into that outcome.
func (c *call) findObstacle(r reply) reply {
	var message string
	var opened gorillaConn
	switch {
	case c.upgrader && r.err != nil:
		message = strings.TrimPrefix(r.err.Error(), upgradeFailure)
	case r.code() != http.StatusSwitchingProtocols || r.resp.Header.Get("Sec-WebSocket-Protocol") != translatedProtocol || !c.Several():
	case c.upgrader:
		opened, message = peekInUpgrader(c.next)
	default:
		if conn, is := r.resp.Body.(io.ReadWriteCloser); is {
			r.resp.Body, message = peek(conn)
		}
	}
	obstacle := c.ObstacleIn(message)
	if obstacle == apirequest.NoObstacle {
		return r
	}
	if opened != nil {
		// The upgrader holds only its latest connection, so the caller gets the error that it would have read from this one.
		opened.Close()
		r = reply{err: errors.New(message)}
	}
	r.Ending = retry.Ending{Outcome: retry.Failed, Obstacle: obstacle}
	return r
}

// gorillaConn is the connection that client-go's WebSocket upgrader keeps.
type gorillaConn interface {
	io.Closer
	SetReadDeadline(time.Time) error
}

// peekInUpgrader is peek for that connection. Neither the upgrader nor the connection offers a way to look without
// consuming, so it takes the connection's own buffer. If a later client-go has none, it finds no error, and a test fails.
func peekInUpgrader(upgrader http.RoundTripper) (conn gorillaConn, message string) {
	field := fieldOf(reflect.ValueOf(upgrader), "Conn")
	buffer := fieldOf(field, "br")
	if !buffer.IsValid() || buffer.Type() != reflect.TypeFor[*bufio.Reader]() {
		return nil, ""
	}
	conn, is := reflect.TypeAssert[gorillaConn](field)
	if !is || conn.SetReadDeadline(time.Now().Add(dialReportTime)) != nil {
		return nil, ""
	}
	message = firstError((*bufio.Reader)(buffer.UnsafePointer()))
	_ = conn.SetReadDeadline(time.Time{}) // It fails only if the connection is closed.
	return conn, message
}

// peekedConn is a WebSocket session whose first message is looked at before the caller gets any of it.
type peekedConn struct {
	io.ReadWriteCloser
	// reader may be used once done is closed.
	reader *bufio.Reader
	done   chan struct{}
}

// peek returns the session to use from now on, and the error in which it has ended before any output, or "".
func peek(conn io.ReadWriteCloser) (_ *peekedConn, message string) {
	p, found := &peekedConn{conn, bufio.NewReader(conn), make(chan struct{})}, make(chan string, 1)
	go func() {
		defer close(p.done)
		found <- firstError(p.reader)
	}()
	select {
	case message = <-found:
	case <-time.After(dialReportTime):
	}
	return p, message
}

func (p *peekedConn) Read(b []byte) (int, error) {
	<-p.done
	return p.reader.Read(b)
}

func firstError(r *bufio.Reader) string {
	first := firstMessage(r)
	if len(first) == 0 || first[0] != errorChannel {
		return ""
	}
	return apirequest.Body{Format: wire.For("application/json"), Data: first[1:]}.Message()
}

// firstMessage consumes nothing. It passes over the empty message with which a server
// greets, and returns nil if the next does not fit in the buffer. RFC 6455, section 5.2, has the framing.
func firstMessage(r *bufio.Reader) []byte {
	const binaryFrame, longLength = 0x82, 126
	for start := 0; ; {
		data, err := r.Peek(start + 2)
		if err != nil || data[start] != binaryFrame || data[start+1] > longLength {
			return nil
		}
		length := int(data[start+1])
		start += 2
		if length == longLength {
			data, err = r.Peek(start + 2)
			if err != nil {
				return nil
			}
			start, length = start+2, int(binary.BigEndian.Uint16(data[start:]))
		}
		data, err = r.Peek(start + length)
		if err != nil {
			return nil
		}
		if length > 1 {
			return data[start:]
		}
		start += length
	}
}
