package xdsserver

import (
	"time"

	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"

	"github.com/apilb/apilb/internal/xds/xdsnode"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Failover is a client's own account of leaving a server.
type Failover struct {
	Client, Cluster string
	Time            time.Time
	// From and To are addresses, as published. They, the cause and the kind of request are not checked.
	From, To, Cause, Request string
}

// takeNews passes on a report's failovers, and returns its news, or nil.
func (s *Server) takeNews(req *lrsv3.LoadStatsRequest, client string) *apilbv1.ClientNews {
	news := xdsnode.ParseNews(req.GetNode().GetMetadata())
	if news == nil || len(req.GetClusterStats()) == 0 {
		return nil
	}
	failovers := news.GetFailovers()
	for _, f := range failovers[max(len(failovers)-xdsnode.MaxFailovers, 0):] {
		if age := f.GetAge().AsDuration(); s.OnFailover != nil && age >= 0 && age <= xdsnode.MaxFailoverAge {
			s.OnFailover(Failover{
				Client: client, Cluster: req.GetClusterStats()[0].GetClusterName(), Time: time.Now().Add(-age),
				From: f.GetFrom(), To: f.GetTo(), Cause: f.GetCause(), Request: f.GetRequest(),
			})
		}
	}
	return news
}
