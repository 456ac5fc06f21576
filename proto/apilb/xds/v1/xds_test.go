package xdsv1

import (
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// This test links both sets of messages, so it would also panic at its start if they shared a name.
func TestEachMessageIsPartOfEnvoys(t *testing.T) {
	ours, compared := File_apilb_xds_v1_xds_proto.Messages(), map[protoreflect.Name]bool{}
	var compare func(original protoreflect.MessageDescriptor)
	compare = func(original protoreflect.MessageDescriptor) {
		message := ours.ByName(original.Name())
		if message == nil {
			return
		}
		compared[message.Name()] = true
		for i := range message.Fields().Len() {
			got := message.Fields().Get(i)
			want := original.Fields().ByName(got.Name())
			switch {
			case want == nil || got.Number() != want.Number() || got.Kind() != want.Kind() || got.Cardinality() != want.Cardinality():
				t.Errorf("%s is no field of %s", got.FullName(), original.FullName())
			case got.Message() != nil && got.Message().Name() != want.Message().Name():
				t.Errorf("%s must be a %s", got.FullName(), want.Message().Name())
			case got.Message() != nil:
				compare(want.Message())
			}
		}
	}
	for _, m := range []proto.Message{
		&adsv3.DiscoveryRequest{}, &adsv3.DiscoveryResponse{}, &clusterv3.Cluster{}, &endpointv3.ClusterLoadAssignment{},
		&lrsv3.LoadStatsRequest{}, &lrsv3.LoadStatsResponse{},
	} {
		compare(m.ProtoReflect().Descriptor())
	}
	if len(compared) != ours.Len() {
		t.Errorf("of %d messages, only %v were compared", ours.Len(), compared)
	}
	for number, name := range HealthStatus_name {
		if number != 0 && name != "HEALTH_STATUS_"+corev3.HealthStatus_name[number] {
			t.Errorf("%s is %s to Envoy", name, corev3.HealthStatus_name[number])
		}
	}
}
