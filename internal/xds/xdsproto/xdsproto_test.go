package xdsproto

import (
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/apilb/apilb/pkg/balancer"
)

func TestAVersionDependsOnContentAlone(t *testing.T) {
	versions := map[string]bool{}
	for i := range 20 {
		// Maps are encoded in any order, unless that is turned off.
		fields, _ := structpb.NewStruct(map[string]any{"a": 1, "b": 2, "c": 3, "d": i % 2})
		resource, err := Encode(fields)
		if err != nil {
			t.Fatal(err)
		}
		versions[resource.Version] = true
	}
	if len(versions) != 2 {
		t.Errorf("two contents gave the versions %v", versions)
	}
}

func TestEveryAffinityHasAWireForm(t *testing.T) {
	for name := range strings.SplitSeq(balancer.AffinityChoices(), ", ") {
		if got := AffinityFromProto(AffinityToProto(balancer.Affinity(name))); string(got) != name {
			t.Errorf("%s came back as %q", name, got)
		}
	}
	if got := AffinityFromProto(99); got != "" {
		t.Errorf("a later release's mode gave %q", got)
	}
}

func TestParseAddress(t *testing.T) {
	socket := func(host string, port uint32) *corev3.SocketAddress {
		return &corev3.SocketAddress{Address: host, PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: port}}
	}
	for address, want := range map[*corev3.SocketAddress]string{
		socket("fd00::1", 6443): "[fd00::1]:6443", socket("CP1.example", 1): "cp1.example:1",
		socket("10.0.0.1", 0): "", socket("a/b", 1): "", nil: "",
	} {
		if got, err := ParseAddress(address); got != want || (err != nil) != (want == "") {
			t.Errorf("%v: got %q, %v", address, got, err)
		}
	}
}
