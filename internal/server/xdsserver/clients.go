package xdsserver

import (
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/apilb/apilb/internal/xds/xdsnode"
)

// Client describes one ADS stream.
type Client struct {
	xdsnode.Identity
	Peer      string
	Connected time.Time
	// UpToDate means that it has accepted the newest of all that it asked for.
	UpToDate bool
	// Rejection is the reason that it gave for a NACK that still stands.
	Rejection string
	// Loads are its last report, if that is still current. An idle client has the server that it prefers.
	Loads []Load
}

// Clients describes the streams, in no order.
func (s *Server) Clients() []Client {
	streams, current := s.allStreams(), s.state.Load()
	clients := make([]Client, 0, len(streams))
	loads := map[origin][]Load{}
	for _, r := range s.reports() {
		busy := slices.DeleteFunc(slices.Clone(r.loads), func(l Load) bool { return l.Rate == 0 && l.InFlight+l.Streams == 0 })
		if len(busy) == 0 && r.home.Address != "" {
			busy = []Load{r.home}
		}
		loads[r.origin] = busy
	}
	for _, st := range streams {
		c := st.describe(current)
		c.Loads = loads[origin{c.ID, c.Peer}]
		clients = append(clients, c)
	}
	return clients
}

// Identities returns who follows a cluster's endpoints.
func (s *Server) Identities(name string) []xdsnode.Identity {
	var identities []xdsnode.Identity
	index := clusterIndex(name)
	for _, st := range s.allStreams() {
		st.mu.Lock()
		if index >= 0 && st.subs[endpointKind].wanted[index] {
			identities = append(identities, st.identity)
		}
		st.mu.Unlock()
	}
	return identities
}

// ClientCount returns the number of ADS streams.
func (s *Server) ClientCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.streams)
}

func (st *stream) describe(s *state) Client {
	st.mu.Lock()
	defer st.mu.Unlock()
	c := Client{Identity: st.identity, Peer: peerOf(st.grpc), Connected: st.connected, UpToDate: st.subs[endpointKind].started}
	for k := range kinds {
		sub := &st.subs[k]
		_, current, err := st.pendingLocked(s, k)
		if err != nil || sub.unacked || sub.rejection != "" || current != sub.sent {
			c.UpToDate = false
		}
		if sub.rejection != "" {
			c.Rejection = sub.rejection
		}
	}
	return c
}

func peerOf(g grpc.ServerStream) string {
	if p, found := peer.FromContext(g.Context()); found {
		return p.Addr.String()
	}
	return ""
}
