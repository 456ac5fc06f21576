package xdsserver

import (
	"cmp"
	"slices"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"golang.org/x/time/rate"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"

	"github.com/apilb/apilb/internal/xds/xdsnode"
)

// request is what the two forms of ADS request have in common.
type request interface {
	GetNode() *corev3.Node
	GetTypeUrl() string
	GetResponseNonce() string
	GetErrorDetail() *statuspb.Status
}

// StreamAggregatedResources serves the state-of-the-world protocol.
func (s *Server) StreamAggregatedResources(g adsv3.AggregatedDiscoveryService_StreamAggregatedResourcesServer) error {
	count := func(req *adsv3.DiscoveryRequest) int { return len(req.GetResourceNames()) }
	return serve(&stream{server: s, grpc: g}, g.Recv, count, func(sub *subscription, req *adsv3.DiscoveryRequest) {
		if sub.nonce != "" && req.GetResponseNonce() != sub.nonce {
			// The client has yet to see the last response, and will ask again when it has.
			return
		}
		names := req.GetResourceNames()
		sub.explicit = sub.explicit || len(names) > 0
		sub.wildcard = !sub.explicit || slices.Contains(names, "*")
		for i, name := range clusterNames {
			sub.wanted[i] = slices.Contains(names, name)
			if !sub.wanted[i] && !sub.wildcard {
				sub.sent[i] = ""
			}
		}
		sub.owed = sub.owed || !sub.started
	})
}

// DeltaAggregatedResources serves the incremental protocol.
func (s *Server) DeltaAggregatedResources(g adsv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	count := func(req *adsv3.DeltaDiscoveryRequest) int {
		return len(req.GetResourceNamesSubscribe()) + len(req.GetResourceNamesUnsubscribe()) + len(req.GetInitialResourceVersions())
	}
	return serve(&stream{server: s, grpc: g, delta: true}, g.Recv, count, func(sub *subscription, req *adsv3.DeltaDiscoveryRequest) {
		add, remove := req.GetResourceNamesSubscribe(), req.GetResourceNamesUnsubscribe()
		sub.wildcard = (sub.wildcard || slices.Contains(add, "*") || !sub.started && len(add) == 0) && !slices.Contains(remove, "*")
		for i, name := range clusterNames {
			if added := slices.Contains(add, name); added || slices.Contains(remove, name) {
				// A client that subscribes again may have forgotten the resource.
				sub.wanted[i], sub.sent[i] = added, ""
			}
			if !sub.started {
				sub.sent[i] = xdsnode.Clip(req.GetInitialResourceVersions()[name])
			}
		}
		sub.owed = sub.owed || !sub.started && sub.wildcard
	})
}

// serve runs a stream. count returns how many resources a request names, and
// apply changes the subscription as it says.
func serve[R request](st *stream, recv func() (R, error), count func(R) int, apply func(*subscription, R)) error {
	s := st.server
	st.connected = time.Now()
	leave, err := admit(s, st.grpc, s.streams, st)
	if err != nil {
		return err
	}
	defer leave()
	defer func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		st.closed = true
	}()
	limiter := rate.NewLimiter(requestRate, requestBurst)
	for {
		req, err := recv()
		if err != nil {
			return s.endOf(st.grpc, err)
		}
		if count(req) > maxResourceNames {
			return s.refuse(st.grpc, "a request may name at most %d resources", maxResourceNames)
		}
		st.mu.Lock()
		if !st.named {
			st.identity, st.named = xdsnode.Parse(req.GetNode()), req.GetNode() != nil
		}
		ack := false
		if k := slices.Index(typeURLs[:], req.GetTypeUrl()); k >= 0 {
			sub := &st.subs[k]
			had := *sub
			ack = st.answeredLocked(sub, req)
			apply(sub, req)
			sub.started = true
			ack = ack && sub.wanted == had.wanted && sub.sent == had.sent
		}
		st.mu.Unlock()
		// The server sets the pace of plain ACKs, so they are free.
		if !ack && !limiter.Allow() {
			return s.refuse(st.grpc, "a stream may send at most %d requests a second", requestRate)
		}
		st.flush()
	}
}

// answeredLocked takes an ACK or a NACK, and reports whether it was an ACK that was due.
func (st *stream) answeredLocked(sub *subscription, req request) bool {
	if !sub.unacked || req.GetResponseNonce() != sub.nonce {
		return false
	}
	sub.unacked, sub.rejection = false, ""
	detail := req.GetErrorDetail()
	if detail == nil {
		return true
	}
	// The rejected version counts as sent, so that the two ends cannot loop.
	sub.rejection = cmp.Or(xdsnode.Clip(detail.GetMessage()), "no reason given")
	st.server.Counters.NACKs.Add(1)
	if st.server.nackLog.Allow() {
		st.server.log.Error(nil, "A client rejected an update",
			"client", st.identity.ID, "kind", st.identity.Kind, "type", req.GetTypeUrl(), "reason", sub.rejection)
	}
	return false
}
