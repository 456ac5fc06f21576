package proxy

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
)

var errClient = errors.New("the client went away, or does not speak TLS")

// open dials the link's server, sends it the hello and passes on the start of
// its answer. It reads the hello from the client if that has not been done.
func (l *link) open(ctx context.Context, hello *[]byte, patience time.Duration) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l.abort = cancel
	l.server.Begin(l, true)
	defer func() {
		if err == nil {
			return
		}
		l.server.End(l, true)
		if l.upstream != nil {
			l.upstream.Close()
		}
		if ctx.Err() == nil && !errors.Is(err, errClient) && !outOfFiles(err) {
			if l.upstream != nil {
				// One client's odd hello must not cost the others their connections.
				l.traffic.Add(busyReads)
				l.server.Check(pool.Now, l.Pinger())
				return
			}
			l.server.Fail(pool.Unreachable, err.Error(), l.Pinger())
		}
	}()

	dialer := net.Dialer{Timeout: max(patience, time.Millisecond), Control: setUserTimeout, KeepAliveConfig: net.KeepAliveConfig{
		Enable: true, Idle: 3 * time.Second, Interval: time.Second, Count: 3,
	}}
	conn, err := dialer.DialContext(ctx, "tcp", l.server.Target().HostPort)
	if err != nil {
		return err
	}
	l.upstream = conn.(*net.TCPConn)
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer stop()
	if *hello == nil {
		if *hello, err = readHello(l.client); err != nil {
			return errClient
		}
	}
	_ = conn.SetDeadline(time.Now().Add(patience))
	first := make([]byte, 1)
	if _, err = conn.Write(*hello); err == nil {
		_, err = io.ReadFull(conn, first)
	}
	if err != nil {
		return fmt.Errorf("no answer to a TLS hello: %w", err)
	}
	l.server.Served(true)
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

// outOfFiles reports an error that is this machine's, and no server's fault.
func outOfFiles(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

const (
	handshakeRecord = 22
	maxHello        = 64 << 10
)

// readHello reads the TLS records that hold a ClientHello.
func readHello(client net.Conn) ([]byte, error) {
	if err := client.SetReadDeadline(time.Now().Add(helloPatience)); err != nil {
		return nil, err
	}
	var records, message []byte
	// A handshake message starts with its type, and its length in three bytes.
	for len(message) < 4 || len(message) < 4+int(binary.BigEndian.Uint32(message)&0xffffff) {
		header := make([]byte, 5)
		if _, err := io.ReadFull(client, header); err != nil {
			return nil, err
		}
		if header[0] != handshakeRecord || len(records) > maxHello {
			return nil, errClient
		}
		body := make([]byte, binary.BigEndian.Uint16(header[3:]))
		if _, err := io.ReadFull(client, body); err != nil {
			return nil, err
		}
		records, message = append(append(records, header...), body...), append(message, body...)
	}
	return records, client.SetReadDeadline(time.Time{})
}
