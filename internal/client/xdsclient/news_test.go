package xdsclient

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/xds/xdsnode"
)

func TestAFailoverIsRepeatedOnNewStreamsUntilItIsAcknowledged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pending := []pool.Failover{{Time: time.Now(), From: "a:1", To: "b:1", Cause: "silent"}}
		config := Config{Load: oneWatch, News: func() (string, []pool.Failover) {
			defer func() { pending = nil }()
			return "b:1", pending
		}}
		var mu sync.Mutex
		var got []string
		streams := 0
		reportWith(t, 7*reportEvery, config, func(stream loadStream) error {
			mu.Lock()
			defer mu.Unlock()
			streams++
			response := &lrsv3.LoadStatsResponse{LoadReportingInterval: durationpb.New(reportEvery)}
			err := stream.Send(response)
			// The node comes first, and then three reports.
			for i := 0; i < 4 && err == nil; i++ {
				var req *lrsv3.LoadStatsRequest
				req, err = stream.Recv()
				if news := xdsnode.ParseNews(req.GetNode().GetMetadata()); news != nil {
					got = append(got, fmt.Sprint(streams, " ", news.GetHome(), " ", len(news.GetFailovers())))
					if streams == 2 {
						err = stream.Send(response)
					}
				}
			}
			return err
		})
		if want := []string{"1 b:1 1", "2 b:1 1", "3 b:1 0", "4 b:1 0"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestTheOutboxIsBounded(t *testing.T) {
	var o outbox
	o.add([]pool.Failover{{From: "sent"}})
	o.send()
	for i := range 100 {
		o.add([]pool.Failover{{From: fmt.Sprint(i)}})
	}
	o.settle(true)
	if got := o.send(); len(got) != xdsnode.MaxFailovers-1 || got[len(got)-1].GetFrom() != "99" {
		t.Errorf("got %v", got)
	}
}
