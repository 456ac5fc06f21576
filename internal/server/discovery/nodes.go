package discovery

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
)

const nodeTimeout = 5 * time.Second

// WithNodes fills in the node and zone that a source left out, from the Nodes
// that match a label selector. The first members wait a moment
// for the Nodes, since the policy may drain a server by its node's name.
func WithNodes(source Source, client kubernetes.Interface, selector string) Source {
	return func(ctx context.Context, update func([]Member)) {
		var mu sync.Mutex
		var members []Member
		var nodes []*corev1.Node
		settled, settle := context.WithTimeout(ctx, nodeTimeout)
		defer settle()
		logError := ratelog.New(ctx, "Cannot read Nodes, which local affinity needs")
		var running sync.WaitGroup
		defer running.Wait()
		running.Go(func() {
			kube.Follow(ctx, client.CoreV1().Nodes(), kube.Follower[*corev1.Node]{
				Labels: selector,
				Trim:   trimNode,
				OnError: func(err error) {
					settle()
					logError(err)
				},
				OnChange: func(all []*corev1.Node) {
					mu.Lock()
					defer mu.Unlock()
					nodes = all
					settle()
					update(locate(members, nodes))
				},
			})
		})
		source(ctx, func(next []Member) {
			<-settled.Done()
			mu.Lock()
			defer mu.Unlock()
			if len(next) > 0 {
				members = next
				update(locate(members, nodes))
			}
		})
	}
}

func trimNode(node *corev1.Node) {
	trimmed := corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: node.Name, ResourceVersion: node.ResourceVersion, Labels: map[string]string{corev1.LabelTopologyZone: node.Labels[corev1.LabelTopologyZone]},
	}}
	for _, a := range node.Status.Addresses {
		if host, err := address.Host(a.Address); err == nil {
			trimmed.Status.Addresses = append(trimmed.Status.Addresses, corev1.NodeAddress{Address: host})
		}
	}
	*node = trimmed
}

func locate(members []Member, nodes []*corev1.Node) []Member {
	located := slices.Clone(members)
	for i, m := range located {
		host := corev1.NodeAddress{Address: address.HostOf(m.Address)}
		var found *corev1.Node
		for _, node := range nodes {
			// Of two Nodes with one address, all replicas must choose the same.
			matches := node.Name == m.Node || m.Node == "" && slices.Contains(node.Status.Addresses, host)
			if matches && (found == nil || node.Name < found.Name) {
				found = node
			}
		}
		if found != nil {
			located[i].Node, located[i].Zone = found.Name, cmp.Or(m.Zone, found.Labels[corev1.LabelTopologyZone])
		}
	}
	return located
}
