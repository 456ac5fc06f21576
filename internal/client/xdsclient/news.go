package xdsclient

import (
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// outbox holds failovers until a replica has answered the report that told of
// them. The replica in use may have died with the server that they are about.
type outbox struct {
	mu        sync.Mutex
	failovers []pool.Failover
	// sent is how many of them await an answer on the present stream. No more go until it comes.
	sent int
}

// add drops the oldest that is not on its way, if there are too many.
func (o *outbox) add(failovers []pool.Failover) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.failovers = append(o.failovers, failovers...)
	if extra := len(o.failovers) - xdsnode.MaxFailovers; extra > 0 {
		o.failovers = append(o.failovers[:o.sent], o.failovers[o.sent+extra:]...)
	}
}

func (o *outbox) send() []*apilbv1.Failover {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.sent > 0 {
		return nil
	}
	var all []*apilbv1.Failover
	for _, f := range o.failovers {
		all = append(all, &apilbv1.Failover{Age: durationpb.New(time.Since(f.Time)), From: f.From, To: f.To, Cause: f.Cause, Request: xdsproto.Text(f.Request)})
	}
	o.sent = len(all)
	return all
}

// settle takes an answer, or the end of the stream.
func (o *outbox) settle(answered bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if answered {
		o.failovers = o.failovers[o.sent:]
	}
	o.sent = 0
}
