package client

import (
	"maps"
	"os"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

const own, member, advertised = "127.0.0.1:2", "127.0.0.1:3", "127.0.0.1:4"

func start(t *testing.T, insecure bool, xds ...bootstrap.Server) *Client {
	origin, err := trust.OriginOf(&rest.Config{Host: "https://" + own, TLSClientConfig: rest.TLSClientConfig{Insecure: insecure}})
	if err != nil {
		t.Fatal(err)
	}
	c := New(Config{Origin: origin, XDS: bootstrap.Config{Servers: xds}})
	t.Cleanup(c.Close)
	c.Follow(t.Context(), nil)
	return c
}

func TestOnlyAClientThatVerifiesFollowsAControlPlane(t *testing.T) {
	// It fails before it dials.
	xds := bootstrap.Server{Address: "127.0.0.1:1", TLS: true, Files: tlsfiles.Files{CA: os.DevNull}}
	if start(t, false, xds).Feed == nil {
		t.Error("a client that verifies has no feed")
	}
	if start(t, true, xds).Feed != nil || start(t, false).Feed != nil {
		t.Error("there is a feed without verification, or without a control plane")
	}
}

func TestTheReserveStandsBehindTheConfiguredServerUntilTheControlPlaneSpeaks(t *testing.T) {
	c := start(t, false)
	expect := func(when string, want map[string]balancer.Health) {
		t.Helper()
		got := map[string]balancer.Health{}
		for _, s := range c.Pool.Status() {
			if !s.Withdrawn {
				got[s.Target.HostPort] = s.Health
			}
		}
		if !maps.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", when, got, want)
		}
	}
	reserve := []snapshot.Member{testxds.Member(own), testxds.Member(member)}
	c.Pool.Reserve(reserve)
	expect("at first", map[string]balancer.Health{own: balancer.Healthy, member: balancer.Draining})
	c.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{testxds.Member(advertised)}})
	c.Pool.Reserve(reserve)
	expect("with a control plane", map[string]balancer.Health{own: balancer.Standby, advertised: balancer.Healthy})
}
