package snapshot_test

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/pkg/snapshot/build"
	"github.com/apilb/apilb/pkg/snapshot/parse"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

// Members come back from the EDS resource in order of address.
func Example() {
	s := snapshot.Snapshot{Name: snapshot.APIServers, Members: []snapshot.Member{
		{Address: "192.0.2.2:6443", Endpoint: balancer.Endpoint{Name: "cp-2", Weight: 2, Health: balancer.Draining}},
		{Address: "192.0.2.1:6443", Endpoint: balancer.Endpoint{Name: "cp-1", Weight: 1}},
	}}

	sent, _ := proto.Marshal(build.LoadAssignment(s))
	received := &xdsv1.ClusterLoadAssignment{}
	if err := proto.Unmarshal(sent, received); err != nil {
		fmt.Println(err)
	}
	members, err := parse.LoadAssignment(received)
	if err != nil {
		fmt.Println(err)
	}
	for _, m := range members {
		fmt.Println(m.Name, m.Address, m.Weight, m.Health)
	}
	// Output:
	// cp-1 192.0.2.1:6443 1 healthy
	// cp-2 192.0.2.2:6443 2 draining
}
