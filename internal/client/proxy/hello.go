package proxy

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"time"
)

const (
	handshakeRecord = 22
	maxHello        = 64 << 10
)

// readHello reads the TLS records that hold a ClientHello.
func readHello(client net.Conn) ([]byte, error) {
	if err := client.SetReadDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return nil, err
	}
	var records, head []byte
	// A handshake message starts with its type, and its length in three bytes.
	for size := 0; len(head) < 4 || size < 4+int(binary.BigEndian.Uint32(head)&0xffffff); {
		header := make([]byte, 5)
		if _, err := io.ReadFull(client, header); err != nil {
			return nil, err
		}
		length := int(binary.BigEndian.Uint16(header[3:]))
		if header[0] != handshakeRecord || len(records)+length > maxHello {
			return nil, errClient
		}
		records = append(append(records, header...), make([]byte, length)...)
		body := records[len(records)-length:]
		if _, err := io.ReadFull(client, body); err != nil {
			return nil, err
		}
		head, size = append(head, body[:min(length, 4-len(head))]...), size+length
	}
	return records, client.SetReadDeadline(time.Time{})
}

// serverName returns the name that a hello asks for, or "". It has crypto/tls start a handshake and give up.
func serverName(ctx context.Context, hello []byte) (name string) {
	nobody, other := net.Pipe()
	other.Close()
	defer nobody.Close()
	config := &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
		name = info.ServerName
		return nil, io.EOF
	}}
	_ = tls.Server(&replayConn{Conn: nobody, unread: hello}, config).HandshakeContext(ctx)
	return name
}

// replayConn gives again what has been read from a connection.
type replayConn struct {
	net.Conn
	unread []byte
}

func (c *replayConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		c.unread = nil
		return c.Conn.Read(p)
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}
