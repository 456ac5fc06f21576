package transport

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

func TestPathsToServersThatAreGoneAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pool.New(pool.Config{})
		defer p.Close()
		rt := &roundTripper{balancer: &Balancer{pool: p}, route: &route{paths: map[*pool.Server]*path{}}}
		for i := range 10 {
			name := fmt.Sprint("server-", i, ":1")
			p.Update(snapshot.Snapshot{Members: []snapshot.Member{{Address: name, Endpoint: balancer.Endpoint{Name: name}}}})
			time.Sleep(time.Hour)
			rt.pathTo(p.Home())
		}
		if len(rt.route.paths) != 1 || rt.route.paths[p.Home()] == nil {
			t.Errorf("it keeps %d paths, want only the one to the present server", len(rt.route.paths))
		}
	})
}
