package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

// The members pass through all that xds-server reads and writes: from Leases to one
// xds-server, which writes the EndpointSlice, and from there to another.
func TestXDSServerRecoversFromARestoreOfEtcd(t *testing.T) {
	c := cluster.Start(t, 2, "--endpoint-reconciler-type=none")
	first, second, namespace := c.Servers[0], c.Servers[1], c.Namespace(t)
	register := func(s *cluster.APIServer) *cluster.Process {
		return cluster.Spawn(t, "register", cluster.Program(t, programs.APILB), "register",
			"--kubeconfig", c.KubeconfigFor(t, s, c.Token), "-n", namespace, "--advertise-address", s.Advertised, cluster.AddressMap())
	}
	writer := c.LaunchXDS(t, cluster.IP(1), namespace, "--discovery=lease", "--write-endpoints", "--advertise-address="+cluster.IP(1))
	reader := c.LaunchXDS(t, cluster.IP(1), namespace, "--advertise-address="+cluster.IP(1))
	// change gives the first server a node and a weight, and waits until both see those, and exactly these members.
	change := func(node string, weight uint32, members ...*cluster.APIServer) {
		t.Helper()
		must(first.Admin.CoreV1().Nodes().Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: node},
			Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: hostOf(first.Advertised)}}},
		}, metav1.CreateOptions{}))(t)
		writePolicy(t, c, writer, fmt.Sprintf("version: 1\nservers: {%q: {weight: %d}}", first.Advertised, weight))
		for _, x := range []*cluster.XDS{writer, reader} {
			x.AwaitStatus(t, fmt.Sprintf("sees node %s, weight %d and %d members", node, weight, len(members)), func(s *status) bool {
				return server(s, first).GetNode() == node && server(s, first).GetOperatorWeight() == weight && len(s.GetServers()) == len(members)
			})
			x.AwaitHealthy(t, members...)
		}
	}
	register(first)
	restore := c.Backup(t)

	// The restored etcd must not catch up by itself while the test waits.
	for range 5000 {
		must(c.Etcd.Members[0].Client.Put(t.Context(), "filler", ""))(t)
	}
	lost := register(second)
	// Of two Nodes with one address the first by name counts, so this one would hide the next if it were not forgotten.
	change("a-lost", 7, first, second)
	lost.Kill()

	restore()
	change("b-new", 9, first)
	register(second)
	reader.AwaitHealthy(t, first, second)
	third := c.LaunchXDS(t, cluster.IP(1), namespace, "--advertise-address="+cluster.IP(1))
	reader.AwaitStatus(t, "learns of a new replica", func(s *status) bool { return slices.Contains(s.GetReplicas(), third.Address) })

	// Each such list takes four seconds, and client-go would make eleven for each of the seven watches.
	waited := 0
	for _, s := range c.Servers {
		metrics := must(s.Admin.Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context()))(t)
		for _, match := range regexp.MustCompile(`\napiserver_request_total\{code="504".*verb="LIST".*} (\d+)`).FindAllSubmatch(metrics, -1) {
			waited += must(strconv.Atoi(string(match[1])))(t)
		}
	}
	if waited > 2*7 {
		t.Errorf("%d lists waited for a revision that was gone", waited)
	}
}
