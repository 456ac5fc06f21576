package transport

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"k8s.io/client-go/util/connrotation"
)

func TestAConnectionIsAbortedOnceNoWriteAwaitsItsAnswer(t *testing.T) {
	plain := new(net.Dialer).DialContext
	for name, dial := range map[string]connrotation.DialFunc{"plain": plain, "with a certificate file": connrotation.NewDialer(plain).DialContext} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		defer listener.Close()
		socket, err := dial(t.Context(), "tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		server, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer server.Close()
		conn := (&connection{Conn: socket}).pin()
		conn.abort()
		if _, err := socket.Write(nil); err != nil {
			t.Errorf("%s: it was closed under a write: %v", name, err)
		}
		conn.unpin(false)
		if _, err := server.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s: the server got %v", name, err)
		}
	}
}
