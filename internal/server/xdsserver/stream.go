package xdsserver

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/internal/xds/xdsproto"
)

// stream is one ADS stream. Its handler's goroutine only receives; whoever has
// news for it sends.
type stream struct {
	server    *Server
	grpc      grpc.ServerStream
	delta     bool
	connected time.Time

	mu       sync.Mutex
	identity xdsnode.Identity
	named    bool
	sending  bool
	closed   bool
	subs     [kinds]subscription
}

// subscription is what a stream wants and has of one type.
type subscription struct {
	wanted [len(clusterNames)]bool
	// explicit means that the client has named resources, so an empty list no longer means all.
	started, explicit, wildcard bool
	// owed means that a response is due even if it would repeat the last.
	owed bool
	sent versions
	// nonce is that of the last response. Nothing more is sent until it is
	// answered, so a client that does not read has at most one waiting.
	nonce     string
	unacked   bool
	rejection string
}

// pendingLocked returns the resources that the client should have of one type.
func (st *stream) pendingLocked(s *state, k kind) (resources [len(clusterNames)]xdsproto.Resource, current versions, err error) {
	sub := &st.subs[k]
	for i, c := range s.clusters {
		// An Envoy that asks for all listeners could not use one that is meant for gRPC.
		if c != nil && (sub.wanted[i] || sub.wildcard && k == clusterKind) {
			if resources[i], err = c.resource(k, st.identity); err != nil {
				return resources, current, err
			}
			current[i] = resources[i].Version
		}
	}
	return resources, current, nil
}

// nextLocked returns the next response to send, or nil, and counts it as sent.
func (st *stream) nextLocked() (*response, error) {
	s := st.server.state.Load()
	for k := range kinds {
		sub := &st.subs[k]
		if !sub.started || sub.unacked {
			continue
		}
		resources, current, err := st.pendingLocked(s, k)
		if err != nil {
			return nil, err
		}
		key := responseKey{kind: k, delta: st.delta, versions: current}
		news := false
		for i, version := range current {
			news = news || version != "" && version != sub.sent[i]
			if st.delta && version == sub.sent[i] {
				key.versions[i] = ""
			}
		}
		// An empty response would delete a named listener or cluster, which this
		// replica may only have yet to find. For endpoints it says nothing.
		if !news && (!sub.owed || key.versions == versions{} && (k == endpointKind || !sub.wildcard)) {
			continue
		}
		r, err := s.response(key, &resources)
		if err != nil {
			return nil, err
		}
		if k == clusterKind {
			st.resendEndpointsLocked(current)
		}
		sub.sent, sub.nonce, sub.unacked, sub.owed = current, r.nonce, true, false
		return r, nil
	}
	return nil, nil
}

// resendEndpointsLocked marks as unsent the endpoints of the clusters that are
// about to change. Envoy warms a changed cluster until it gets them again.
func (st *stream) resendEndpointsLocked(next versions) {
	for i, sent := range st.subs[clusterKind].sent {
		if sent != "" && sent != next[i] {
			st.subs[endpointKind].sent[i] = ""
		}
	}
}

// flush sends what is due. It returns at once if another goroutine is at it.
func (st *stream) flush() {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.sending {
		return
	}
	st.sending = true
	defer func() { st.sending = false }()
	for !st.closed {
		r, err := st.nextLocked()
		if err != nil {
			st.server.log.Error(err, "Cannot encode a response")
		}
		if r == nil {
			return
		}
		st.mu.Unlock()
		err = st.grpc.SendMsg(r)
		st.server.Counters.Responses.Add(1)
		st.mu.Lock()
		st.closed = st.closed || err != nil
	}
}

// stuckAfter is how long a broadcast may make no progress before it gets more senders.
const stuckAfter = 2 * time.Millisecond

// broadcast flushes the streams in the background. A send only queues its
// message, so a few goroutines serve thousands of streams. It blocks only for a
// client that answers responses without reading them, and then others take over.
func broadcast(streams []*stream) {
	var next atomic.Int64
	send := func() {
		for i := next.Add(1); i <= int64(len(streams)); i = next.Add(1) {
			streams[i-1].flush()
		}
	}
	go func() {
		for seen, senders := int64(0), runtime.GOMAXPROCS(0); next.Load() < int64(len(streams)); time.Sleep(stuckAfter) {
			if next.Load() == seen {
				for range senders {
					go send()
				}
				senders = min(2*senders, 256)
			}
			seen = next.Load()
		}
	}()
}
