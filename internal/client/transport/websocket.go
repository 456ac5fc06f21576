package transport

import (
	"bufio"
	"encoding/binary"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
)

const (
	// With translatedProtocol, an apiserver accepts an exec or attach before it dials the kubelet, and reports a failure on errorChannel.
	translatedProtocol = "v5.channel.k8s.io"
	errorChannel       = 3
	// upgradeFailure starts the error into which client-go's WebSocket upgrader turns a server's answer.
	upgradeFailure = "unable to upgrade streaming request: "
)

// obstacleToWebSocket finds the server errors that do not come as a 5xx.
func (c *call) obstacleToWebSocket(r reply) apirequest.Obstacle {
	var message string
	switch {
	case c.upgrader && r.err != nil:
		message = strings.TrimPrefix(r.err.Error(), upgradeFailure)
	case c.upgrader:
		// It keeps the connection to itself.
	case r.code() == http.StatusSwitchingProtocols && r.resp.Header.Get("Sec-WebSocket-Protocol") == translatedProtocol && c.Several():
		if conn, is := r.resp.Body.(io.ReadWriteCloser); is {
			peeked := peek(conn)
			r.resp.Body, message = peeked, peeked.awaitError(detector.Quiet)
		}
	}
	return c.ObstacleIn(message)
}

// peekedConn is a WebSocket session whose first message is looked at before the caller gets any of it.
type peekedConn struct {
	io.ReadWriteCloser
	reader *bufio.Reader
	// first may be used, and so may reader, once done is closed.
	first []byte
	done  chan struct{}
}

func peek(conn io.ReadWriteCloser) *peekedConn {
	p := &peekedConn{ReadWriteCloser: conn, reader: bufio.NewReader(conn), done: make(chan struct{})}
	go func() {
		defer close(p.done)
		p.first = firstMessage(p.reader)
	}()
	return p
}

// awaitError returns "" unless the session has ended in an error, before any output and within the time.
// Nothing tells of a dial that succeeded, so a command that prints nothing gets its input that much later.
func (p *peekedConn) awaitError(limit time.Duration) string {
	select {
	case <-p.done:
		if len(p.first) > 0 && p.first[0] == errorChannel {
			return apirequest.Body{Format: wire.For("application/json"), Data: p.first[1:]}.Message()
		}
	case <-time.After(limit):
	}
	return ""
}

func (p *peekedConn) Read(b []byte) (int, error) {
	<-p.done
	return p.reader.Read(b)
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
