package etcdlb_test

import (
	"context"
	"fmt"

	"github.com/apilb/apilb/etcdlb"
)

// New names what is wrong with an endpoint before it dials anything. For a
// whole program, see examples/etcd-remove-member.
func ExampleNew() {
	_, err := etcdlb.New(context.Background(), etcdlb.Options{Endpoints: []string{"portforward://etcd.kube-system.deployment:2379"}})
	fmt.Println(err)
	// Output: etcdlb: endpoint 1: "portforward://etcd.kube-system.deployment:2379" has the type "deployment": use pod or service
}
