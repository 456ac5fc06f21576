// Package testxds runs the real xDS server for tests, with endpoints that the test chooses.
package testxds

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"

	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// MaxClients is the server's limit.
const MaxClients = 50

// Server is listening until the test ends, or Stop.
type Server struct {
	*xdsserver.Server
	Address string
	// Bootstrap is the path of a clients' file.
	Bootstrap string
	Stop      func()
	tb        testing.TB
}

// Member returns a healthy member.
func Member(hostPort string) snapshot.Member {
	return snapshot.Member{Address: hostPort, Endpoint: balancer.Endpoint{Name: hostPort, Weight: 100}}
}

// Start serves the members as the apiservers.
func Start(tb testing.TB, members ...snapshot.Member) *Server {
	tb.Helper()
	s := &Server{Server: xdsserver.New(MaxClients, logr.Discard()), tb: tb}
	s.Set(members...)
	s.Address, s.Bootstrap, s.Stop = Serve(tb, s.Register, xdsserver.ServerOptions()...)
	return s
}

// Set publishes other members.
func (s *Server) Set(members ...snapshot.Member) {
	if _, err := s.Publish(snapshot.Snapshot{Name: snapshot.APIServers, Members: members}); err != nil {
		s.tb.Fatal(err)
	}
}

// Serve runs any gRPC services on loopback, and returns their address and a bootstrap file for it.
func Serve(tb testing.TB, register func(*grpc.Server), options ...grpc.ServerOption) (hostPort, path string, stop func()) {
	tb.Helper()
	listener, err := (&net.ListenConfig{}).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	g := grpc.NewServer(options...)
	register(g)
	go func() { _ = g.Serve(listener) }()
	tb.Cleanup(g.Stop)
	hostPort, path = listener.Addr().String(), filepath.Join(tb.TempDir(), "xds-bootstrap.json")
	text, err := bootstrap.Config{Servers: []bootstrap.Server{{Address: hostPort}}}.Marshal()
	if err == nil {
		err = os.WriteFile(path, text, 0o600)
	}
	if err != nil {
		tb.Fatal(err)
	}
	return hostPort, path, g.Stop
}
