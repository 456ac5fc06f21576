package snapshot_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"google.golang.org/protobuf/proto"

	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/pkg/snapshot/build"
	"github.com/apilb/apilb/pkg/snapshot/parse"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

func sample() snapshot.Snapshot {
	return snapshot.Snapshot{Name: snapshot.APIServers, Affinity: balancer.AffinityLocal, Members: []snapshot.Member{
		{Address: "10.0.0.1:6443", Endpoint: balancer.Endpoint{Name: "a", Weight: 1, Node: "n", Zone: "z", SpillPercent: 5}, Leader: true},
		{Address: "10.0.0.2:6443", Endpoint: balancer.Endpoint{Name: "b", Weight: 2}},
		{Address: "10.0.0.3:6443", Endpoint: balancer.Endpoint{Name: "c", Weight: 3, HashWeight: 7, Health: balancer.Draining}},
		{Address: "[fd00::4]:6443", Endpoint: balancer.Endpoint{Name: "d", Weight: 4, Health: balancer.Unhealthy}, Reason: "why"},
	}}
}

func send(t *testing.T, from, into proto.Message) {
	t.Helper()
	data, err := proto.Marshal(from)
	if err == nil {
		err = proto.Unmarshal(data, into)
	}
	if err != nil {
		t.Fatal(err)
	}
}

// received parses a resource as a client gets it.
func received(t *testing.T, sent *endpointv3.ClusterLoadAssignment) ([]snapshot.Member, error) {
	t.Helper()
	assignment := &xdsv1.ClusterLoadAssignment{}
	send(t, sent, assignment)
	return parse.LoadAssignment(assignment)
}

func TestRoundTrip(t *testing.T) {
	s := sample()
	members, err := received(t, build.LoadAssignment(s))
	if err != nil || !slices.Equal(members, s.Members) {
		t.Errorf("got %+v, %v", members, err)
	}
	cluster := &xdsv1.Cluster{}
	send(t, build.Cluster(s), cluster)
	if affinity, err := parse.Cluster(cluster); affinity != s.Affinity || err != nil {
		t.Errorf("got %q, %v", affinity, err)
	}
	for _, err := range []error{build.LoadAssignment(s).ValidateAll(), build.Cluster(s).ValidateAll(), build.Listener(s).ValidateAll()} {
		if err != nil {
			t.Error(err)
		}
	}
}

func TestVersionFollowsContentAlone(t *testing.T) {
	version := func(s snapshot.Snapshot) string {
		r, err := xdsproto.Encode(build.LoadAssignment(s))
		if err != nil {
			t.Fatal(err)
		}
		return r.Version
	}
	reordered, changed := sample(), sample()
	slices.Reverse(reordered.Members)
	reordered.Members = append(reordered.Members, reordered.Members[0])
	changed.Members[0].Weight++
	if version(reordered) != version(sample()) || version(changed) == version(sample()) {
		t.Errorf("versions: %s, reordered %s, changed %s", version(sample()), version(reordered), version(changed))
	}
}

func TestSidecarGetsItsOwnOrder(t *testing.T) {
	s, firsts := sample(), map[string]bool{}
	levels := func(view build.Sidecar) (text string) {
		for _, level := range view.LoadAssignment().GetEndpoints() {
			members, _ := received(t, &endpointv3.ClusterLoadAssignment{Endpoints: []*endpointv3.LocalityLbEndpoints{level}})
			text += fmt.Sprint(" ", level.GetPriority(), ":")
			for _, m := range members {
				text += fmt.Sprint(m.Name, m.Weight)
			}
		}
		return text
	}
	for n := range 20 {
		firsts[levels(build.ForSidecar(s, balancer.Client{ID: fmt.Sprint(n)}, balancer.AffinityClient))] = true
	}
	if len(firsts) != 2 || !firsts[" 0:a1 1:b1 2:c1 3:d1"] || !firsts[" 0:b1 1:a1 2:c1 3:d1"] {
		t.Errorf("orders under client: %v", firsts)
	}
	if got := levels(build.ForSidecar(s, balancer.Client{}, balancer.AffinityNone)); got != " 0:a1b2 1:c3 2:d4" {
		t.Errorf("under none: %s", got)
	}
}

func TestInvalidAssignmentsAreRefused(t *testing.T) {
	for want, address := range map[string]string{"port from 1": "10.0.0.9:0", "one machine": "0.0.0.0:1", "not an IP address": "a/b@c:1"} {
		s := sample()
		s.Members[0].Address = address
		if _, err := received(t, build.LoadAssignment(s)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", address, err, want)
		}
	}
}

func FuzzParseLoadAssignment(f *testing.F) {
	seed, _ := proto.Marshal(build.LoadAssignment(sample()))
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		assignment := &xdsv1.ClusterLoadAssignment{}
		if proto.Unmarshal(data, assignment) != nil {
			return
		}
		if members, err := parse.LoadAssignment(assignment); err == nil {
			if again, err := received(t, build.LoadAssignment(snapshot.Snapshot{Members: members})); err != nil || len(again) != len(members) {
				t.Errorf("%+v came back as %+v, %v", members, again, err)
			}
		}
	})
}

func TestASidecarIsToldToLeaveOnlyWhileThereIsSomewhereToGo(t *testing.T) {
	for want, healths := range map[string][]balancer.Health{
		"bcd": {balancer.Healthy, balancer.Draining, balancer.Degraded, balancer.Unhealthy},
		"":    {balancer.Draining, balancer.Draining, balancer.Degraded, balancer.Unhealthy},
	} {
		var s snapshot.Snapshot
		for i, health := range healths {
			s.Members = append(s.Members, snapshot.Member{Address: fmt.Sprintf("%c:1", 'a'+i), Endpoint: balancer.Endpoint{Health: health}})
		}
		got := ""
		for _, level := range build.ForSidecar(s, balancer.Client{}, balancer.AffinityNone).LoadAssignment().GetEndpoints() {
			for _, e := range level.GetLbEndpoints() {
				if e.GetMetadata().GetFilterMetadata()["apilb.sidecar"].GetFields()["leave"].GetStringValue() != "" {
					got += e.GetEndpoint().GetAddress().GetSocketAddress().GetAddress()
				}
			}
		}
		if got != want {
			t.Errorf("%v: told to leave %q, want %q", healths, got, want)
		}
	}
}
