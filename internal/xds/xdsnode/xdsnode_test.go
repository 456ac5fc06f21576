package xdsnode

import (
	"strings"
	"testing"

	"github.com/apilb/apilb/pkg/balancer"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

func TestParse(t *testing.T) {
	full := Identity{Client: balancer.Client{ID: "me", Node: "n", Zone: "z"}, Kind: KindProxy, Affinity: balancer.AffinityLocal}
	named := func(id string) Identity { return Identity{Client: balancer.Client{ID: id}} }
	long := strings.Repeat("x", maxText-1)
	for name, test := range map[string]struct {
		node *xdsv1.Node
		want Identity
	}{
		"a shared node ID":       {full.Node("fleet", "apilb"), full},
		"a stock client":         {&xdsv1.Node{Id: "stock"}, named("stock")},
		"no node":                {nil, Identity{}},
		"an unknown affinity":    {Identity{Affinity: "sticky"}.Node("", ""), Identity{}},
		"cut inside a character": {&xdsv1.Node{Id: long + "éé"}, named(long + "?")},
	} {
		if got := Parse(test.node); got != test.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestEffective(t *testing.T) {
	for _, test := range []struct {
		id             Identity
		fallback, want balancer.Affinity
	}{
		{Identity{}, "", balancer.AffinityClient},
		{Identity{}, balancer.AffinityResource, balancer.AffinityResource},
		{Identity{Affinity: balancer.AffinityNone}, balancer.AffinityLocal, balancer.AffinityNone},
		{Identity{Kind: KindEnvoy}, balancer.AffinityResource, balancer.AffinityClient},
		{Identity{Kind: KindProxy, Affinity: balancer.AffinityResource}, "", balancer.AffinityClient},
	} {
		if got := test.id.Effective(test.fallback); got != test.want {
			t.Errorf("%+v: got %q", test, got)
		}
	}
}

func TestLocateFillsInOnlyWhatIsMissing(t *testing.T) {
	t.Setenv("APILB_NODE", "ours")
	t.Setenv("NODE_NAME", "theirs")
	t.Setenv("APILB_ZONE", "env")
	if given := (balancer.Client{ID: "me", Node: "n", Zone: "z"}); Locate(given, "file") != given {
		t.Errorf("got %+v", Locate(given, "file"))
	}
	for bootstrapZone, want := range map[string]string{"file": "file", "": "env"} {
		if got := Locate(balancer.Client{}, bootstrapZone); !strings.Contains(got.ID, "/xdsnode.test") || got.Node != "ours" || got.Zone != want {
			t.Errorf("got %+v, want the zone %q", got, want)
		}
	}
}
