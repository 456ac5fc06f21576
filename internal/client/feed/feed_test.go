package feed

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// unusable fails before it dials, so it needs no network.
var unusable = bootstrap.Server{Address: "127.0.0.1:1", TLS: true, Files: tlsfiles.Files{CA: os.DevNull}}

func start(t *testing.T, server bootstrap.Server, state *statefile.Store) (*Feed, *pool.Pool) {
	p := pool.New(pool.Config{})
	t.Cleanup(p.Close)
	f := Start(t.Context(), p, Config{Bootstrap: bootstrap.Config{Servers: []bootstrap.Server{server}}, Cluster: snapshot.APIServers, State: state})
	t.Cleanup(f.Stop)
	return f, p
}

func TestEndpointsOutlastARestartWithoutTheControlPlane(t *testing.T) {
	const member = "127.0.0.1:2"
	path := filepath.Join(t.TempDir(), "state.json")
	for _, server := range []bootstrap.Server{{Address: testxds.Start(t, testxds.Member(member)).Address}, unusable} {
		f, p := start(t, server, statefile.New(path, "prod", logr.Discard()))
		f.Await(t.Context(), time.Minute)
		if got := p.Status(); len(got) != 1 || got[0].Advertised != member {
			t.Errorf("from %s, got %+v", server.Address, got)
		}
		f.Stop()
	}
}

func TestAwaitEndsWhenTheReplicaFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, _ := start(t, unusable, nil)
		began := time.Now()
		f.Await(t.Context(), time.Minute)
		if time.Since(began) > time.Second || f.Status().Err == nil {
			t.Errorf("waited %v, with the status %+v", time.Since(began), f.Status())
		}
	})
}

func TestBadHealthExpiresWithoutAControlPlaneButADrainDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, p := start(t, unusable, nil)
		told := []balancer.Health{balancer.Degraded, balancer.Unhealthy, balancer.Draining}
		members := []snapshot.Member{testxds.Member("127.0.0.1:2"), testxds.Member("127.0.0.1:3"), testxds.Member("127.0.0.1:4")}
		for i := range members {
			members[i].Health = told[i]
		}
		f.update(snapshot.Snapshot{Members: members})
		for _, want := range [][]balancer.Health{told, {balancer.Healthy, balancer.Healthy, balancer.Draining}} {
			time.Sleep(healthExpiry - time.Second)
			var got []balancer.Health
			for _, s := range p.Status() {
				got = append(got, s.Health)
			}
			if !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
		}
	})
}
