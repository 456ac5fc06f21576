package proxy

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"testing"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/pkg/snapshot"
)

func TestOnlyItsOwnNameIsHandedOver(t *testing.T) {
	ca := testpki.NewCA("test")
	shake := func(name string) func(net.Conn) {
		config := ca.Config(ca.Issue(name, "own.localhost", "a.own.localhost", "other", "127.0.0.1"))
		return func(conn net.Conn) {
			defer conn.Close()
			_ = tls.Server(conn, config).Handshake()
		}
	}
	server, listener := listen(t), listen(t)
	go func() {
		for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
			go shake("apiserver")(conn)
		}
	}()
	p := &Proxy{Pool: pool.New(pool.Config{}), Own: shake("proxy"), OwnName: "own.localhost"}
	defer p.Pool.Close()
	p.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{testxds.Member(server.Addr().String())}})
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { p.Serve(ctx, Port{Listener: listener}) })
	defer serving.Wait()
	defer cancel()
	// A client that dials an address asks for no name.
	for name, want := range map[string]string{"own.localhost": "proxy", "OWN.localhost": "proxy", "a.own.localhost": "apiserver", "other": "apiserver", "": "apiserver"} {
		config := ca.Config(nil)
		config.ServerName = name
		conn, err := tls.Dial("tcp", listener.Addr().String(), config)
		if err != nil {
			t.Fatalf("%q: %v", name, err)
		}
		if got := conn.ConnectionState().PeerCertificates[0].Subject.CommonName; got != want {
			t.Errorf("%q reached the %s", name, got)
		}
		conn.Close()
	}
}
