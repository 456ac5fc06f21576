// Package xdsserver serves snapshots over ADS, in both its state-of-the-world
// and delta forms, and collects load over LRS.
//
// It uses go-control-plane's API types but not its caches, which marshal a
// response for each client, ignore NACKs and remember nodes that have left.
// Here a response is encoded once for all the streams that need it.
package xdsserver

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"github.com/go-logr/logr"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/pkg/snapshot"
)

// Counters count what the server has done.
type Counters struct {
	Updates, Responses, NACKs, Refusals atomic.Int64
}

// Server is safe for concurrent use.
type Server struct {
	adsv3.UnimplementedAggregatedDiscoveryServiceServer
	Counters Counters
	// OnFailover, if set before the server is registered, gets each failover that a client reports.
	OnFailover func(Failover)

	log                 logr.Logger
	nackLog, refusalLog *rate.Limiter
	maxClients          int
	state               atomic.Pointer[state]
	publishMu           sync.Mutex

	mu        sync.Mutex
	streams   map[*stream]struct{}
	reporters map[*reporter]struct{}
}

// New returns a server with nothing to serve. It takes up to maxClients ADS
// streams, and as many for load.
func New(maxClients int, log logr.Logger) *Server {
	s := &Server{
		log: log, nackLog: rate.NewLimiter(1, 10), refusalLog: rate.NewLimiter(rate.Every(10*time.Second), 10), maxClients: maxClients,
		streams: map[*stream]struct{}{}, reporters: map[*reporter]struct{}{},
	}
	s.state.Store(&state{})
	return s
}

// Register adds the services to a server that was made with ServerOptions.
func (s *Server) Register(g *grpc.Server) {
	adsv3.RegisterAggregatedDiscoveryServiceServer(g, s)
	lrsv3.RegisterLoadReportingServiceServer(g, s)
}

// Publish serves a cluster's snapshot, and reports whether anything changed.
// It never waits for a client. An empty snapshot changes nothing.
func (s *Server) Publish(snap snapshot.Snapshot) (bool, error) {
	index := clusterIndex(snap.Name)
	if index < 0 {
		return false, fmt.Errorf("unknown cluster %q", snap.Name)
	}
	if len(snap.Members) == 0 {
		return false, nil
	}
	next, err := encodeCluster(snap)
	if err != nil {
		return false, err
	}
	s.publishMu.Lock()
	defer s.publishMu.Unlock()
	old := s.state.Load()
	if old.clusters[index].same(next) {
		return false, nil
	}
	updated := &state{generation: old.generation + 1, clusters: old.clusters}
	updated.clusters[index] = next
	s.state.Store(updated)
	s.Counters.Updates.Add(1)
	broadcast(s.allStreams())
	return true, nil
}

// Version returns that of a cluster's endpoints, or "" if it has none yet.
func (s *Server) Version(name string) string {
	if index := clusterIndex(name); index >= 0 {
		if c := s.state.Load().clusters[index]; c != nil {
			return c.resources[endpointKind].Version
		}
	}
	return ""
}

// Ready reports whether there are apiserver endpoints to serve.
func (s *Server) Ready() bool { return s.Version(snapshot.APIServers) != "" }

func (s *Server) allStreams() []*stream {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(make([]*stream, 0, len(s.streams)), maps.Keys(s.streams))
}

// admit adds a member to one of the server's sets, and returns what removes it.
func admit[T comparable](s *Server, g grpc.ServerStream, set map[T]struct{}, member T) (func(), error) {
	if !s.Ready() {
		// Refusing sends the client on to a replica that has something to say.
		return nil, status.Error(codes.Unavailable, "this xds-server has not found the apiservers yet; see its log")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(set) >= s.maxClients {
		return nil, s.refuse(g, "this xds-server is at its limit of %d clients: add replicas, or raise --max-clients", s.maxClients)
	}
	set[member] = struct{}{}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(set, member)
	}, nil
}

// Refused counts and logs a peer's passing of a limit.
func (s *Server) Refused(peer string, why error) {
	s.Counters.Refusals.Add(1)
	if s.refusalLog.Allow() {
		s.log.Error(why, "Refusing a client", "peer", peer)
	}
}

func (s *Server) refuse(g grpc.ServerStream, format string, limit int) error {
	why := fmt.Errorf(format, limit)
	s.Refused(peerOf(g), why)
	return status.Error(codes.ResourceExhausted, why.Error())
}

// endOf returns how a stream ends after a failure to receive. gRPC itself refuses a message that is too large.
func (s *Server) endOf(g grpc.ServerStream, err error) error {
	switch {
	case errors.Is(err, io.EOF):
		return nil
	case status.Code(err) == codes.ResourceExhausted:
		s.Refused(peerOf(g), err)
	}
	return err
}
