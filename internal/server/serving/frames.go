package serving

import (
	"bytes"
	"net"
	"sync"

	"golang.org/x/net/http2"
)

const frameHeader = 9

var frameBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// wholeFrames gives each HTTP/2 DATA frame one write. With no write buffer, gRPC
// writes its header and each piece of its payload separately, from one goroutine.
type wholeFrames struct {
	net.Conn
	// frame is nil between frames. owed is how much of its payload is to come.
	frame *bytes.Buffer
	owed  int
}

func (c *wholeFrames) Write(p []byte) (int, error) {
	switch {
	case c.frame != nil:
		c.owed -= len(p)
	case len(p) == frameHeader && http2.FrameType(p[3]) == http2.FrameData:
		c.frame, c.owed = frameBuffers.Get().(*bytes.Buffer), int(p[0])<<16|int(p[1])<<8|int(p[2])
	default:
		return c.Conn.Write(p)
	}
	if c.frame.Write(p); c.owed > 0 {
		return len(p), nil
	}
	_, err := c.Conn.Write(c.frame.Bytes())
	c.frame.Reset()
	frameBuffers.Put(c.frame)
	if c.frame = nil; err != nil {
		return 0, err
	}
	return len(p), nil
}
