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
	server, listener, passOnly := listen(t), listen(t), listen(t)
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
	serving.Go(func() { p.Serve(ctx, Port{Listener: listener}, Port{Listener: passOnly, PassOnly: true}) })
	defer serving.Wait()
	defer cancel()
	reached := func(port net.Listener, name string) string {
		config := ca.Config(nil)
		config.ServerName = name
		conn, err := tls.Dial("tcp", port.Addr().String(), config)
		if err != nil {
			t.Fatalf("%q: %v", name, err)
		}
		defer conn.Close()
		return conn.ConnectionState().PeerCertificates[0].Subject.CommonName
	}
	// A client that dials an address asks for no name.
	for name, want := range map[string]string{"own.localhost": "proxy", "OWN.localhost": "proxy", "a.own.localhost": "apiserver", "other": "apiserver", "": "apiserver"} {
		if got := reached(listener, name); got != want {
			t.Errorf("%q reached the %s", name, got)
		}
		if got := reached(passOnly, name); got != "apiserver" {
			t.Errorf("on a port that only passes through, %q reached the %s", name, got)
		}
	}
}
