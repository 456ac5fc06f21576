package transport

import (
	"crypto/tls"
	"net"
	"reflect"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/version"
)

// connection is one that net/http has handed out. The methods of a nil one do nothing.
type connection struct {
	net.Conn
	// shared means HTTP/2.
	shared bool
	// heard is when a stream or a ping last got something on it.
	heard atomic.Pointer[time.Time]
	// version is its server's, if that has been asked.
	version atomic.Pointer[version.Version]
	// pins counts the writes whose answers it may yet bring, and doomed means that it is to be aborted after the last.
	pins   atomic.Int64
	doomed atomic.Bool
}

func (c *connection) hear() {
	if c != nil {
		c.heard.Store(new(time.Now()))
	}
}

func (c *connection) pin() *connection {
	if c != nil {
		c.pins.Add(1)
	}
	return c
}

// unpin undoes pin. An answer shows that the connection works after all.
func (c *connection) unpin(answered bool) {
	if c == nil {
		return
	}
	if answered {
		c.doomed.Store(false)
	}
	if c.pins.Add(-1) == 0 && c.doomed.Load() {
		go c.abort()
	}
}

// abort takes it out of net/http's pool, where it would stay for another 45 s. A TLS goodbye could block, so it closes
// the socket. It drops what that still holds, which the kernel would else deliver when a paused machine wakes.
func (c *connection) abort() {
	if c == nil {
		return
	}
	socket := c.Conn
	if secure, is := socket.(*tls.Conn); is {
		socket = secure.NetConn()
	}
	if tcp, is := unwrap(socket).(interface{ SetLinger(int) error }); is {
		_ = tcp.SetLinger(0) // It fails only if the socket is closed.
	}
	c.doomed.Store(true)
	if c.pins.Load() == 0 {
		socket.Close()
	}
}

// unwrap returns the socket inside the wrapper that client-go uses for certificate files and exec plugins, which has no method for that.
func unwrap(conn net.Conn) net.Conn {
	if field := fieldOf(reflect.ValueOf(conn), "Conn"); field.IsValid() && field.CanInterface() {
		if inner, is := reflect.TypeAssert[net.Conn](field); is {
			return inner
		}
	}
	return conn
}

// fieldOf takes a struct or a pointer to one, and returns the zero value if there is no such field.
func fieldOf(v reflect.Value, name string) reflect.Value {
	v = reflect.Indirect(v)
	if v.Kind() == reflect.Struct {
		return v.FieldByName(name)
	}
	return reflect.Value{}
}
