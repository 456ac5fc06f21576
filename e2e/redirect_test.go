package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/cli/node/redirect"
)

// peer is a network namespace beside the tests' own, which stands for the node. The zero peer is the node itself.
type peer struct {
	namespace string
	address   netip.Addr
}

// shell runs a script in the tests' namespace.
func shell(t cluster.T, format string, args ...any) string {
	t.Helper()
	return cluster.Command(t, "PATH="+os.Getenv("PATH")+":/usr/sbin", "sh", "-ec", fmt.Sprintf(format, args...)).OK(t)
}

// afterwards runs a script when the test has ended.
func afterwards(t *testing.T, format string, args ...any) {
	t.Cleanup(func() {
		if !cluster.Run(context.Background(), func(t cluster.T) { shell(t, format, args...) }) {
			t.Error("the network namespace could not be restored")
		}
	})
}

// newPeer joins a new namespace to the node by a veth pair. The node has the network's first address, and is the peer's gateway.
func newPeer(t *testing.T, device string, network netip.Prefix) peer {
	holder := cluster.Spawn(t, device, "unshare", "--net", "sh", "-c", "echo entered; exec sleep infinity")
	holder.AwaitLog(t, "entered")
	gateway := network.Addr().Next()
	p := peer{fmt.Sprintf("/proc/%d/ns/net", holder.PID()), gateway.Next()}
	options := fmt.Sprint(network.Bits(), map[bool]string{true: " nodad"}[gateway.Is6()])
	shell(t, "ip link add %s type veth peer eth0 netns %d; ip address add %s/%s dev %[1]s; ip link set %[1]s up", device, holder.PID(), gateway, options)
	afterwards(t, "ip link delete %s", device)
	shell(t, "nsenter --net=%s sh -ec 'ip address add %s/%s dev eth0; ip link set eth0 up; ip route add default via %s'", p.namespace, p.address, options, gateway)
	return p
}

func (p peer) dial(to netip.AddrPort, timeout time.Duration) (conn net.Conn, err error) {
	if p.namespace == "" {
		return net.DialTimeout("tcp", to.String(), timeout)
	}
	namespace, err := os.Open(p.namespace)
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		// It is never unlocked, so the thread ends here.
		runtime.LockOSThread()
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			conn, err = net.DialTimeout("tcp", to.String(), timeout)
		}
	}()
	<-done
	return conn, err
}

// redirectedNode runs what apilb node install --pods would, with a pod and another machine.
type redirectedNode struct {
	cluster           *cluster.Cluster
	service, listener netip.AddrPort
	pod, neighbour    peer
	proxy, renewer    *cluster.Process
}

func startRedirectedNode(t *testing.T, c *cluster.Cluster, service, podNetwork, nodeNetwork string) *redirectedNode {
	n := &redirectedNode{cluster: c, service: netip.MustParseAddrPort(service)}
	n.listener = redirect.Listener(n.service)
	n.pod, n.neighbour = newPeer(t, "pod0", netip.MustParsePrefix(podNetwork)), newPeer(t, "uplink0", netip.MustParsePrefix(nodeNetwork))
	// In place of a default route.
	shell(t, "ip route add %s via %s", n.service.Addr(), n.neighbour.address)
	t.Cleanup(func() {
		cluster.Must(t, redirect.RemoveTable(context.Background(), redirect.Exec))
		cluster.Must(t, redirect.RemoveAddress(context.Background(), redirect.Exec))
	})
	// The proxy starts before its address exists. Its limit is low, so that a test can reach it.
	n.proxy = cluster.Spawn(t, "proxy", cluster.Program(t, programs.APILBProxy), "--listen=127.0.0.1:7445", "--metrics-bind-address=127.0.0.1:7446",
		"--pod-listen="+n.listener.String(), "--pod-max-connections=64", "--certificate-authority="+c.CAFile,
		"--xds-server="+cluster.Address(cluster.IP(9)), "--apiserver-endpoints="+strings.Join(c.URLs(), ","))
	n.proxy.AwaitLog(t, "Serving")
	n.renewer = cluster.Spawn(t, "renewer", cluster.Program(t, programs.APILB), "node", "redirect", "--service="+service)
	n.renewer.AwaitLog(t, "Leading new connections to the proxy")
	return n
}

type route string

const viaProxy, viaKubeProxy route = "the proxy", "kube-proxy"

// connect has a peer verify an apiserver at the Service's address, and says which way it went.
func (n *redirectedNode) connect(t *testing.T, from peer, timeout time.Duration) (route, error) {
	conn, err := from.dial(n.service, timeout)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(n.cluster.CA.Cert)
	_ = conn.SetDeadline(time.Now().Add(timeout))
	if err := tls.Client(conn, &tls.Config{RootCAs: roots, ServerName: cluster.SharedName}).Handshake(); err != nil {
		return "", err
	}
	if shell(t, "ss -Htn state established src '%s' dst '%s'", n.listener, conn.LocalAddr()) != "" {
		return viaProxy, nil
	}
	return viaKubeProxy, nil
}

// await waits until each peer's new connections work, and go that way.
func (n *redirectedNode) await(t *testing.T, want route, peers ...peer) {
	t.Helper()
	start := time.Now()
	for _, from := range peers {
		cluster.Eventually(t, fmt.Sprintf("%+v connects through %s", from, want), func() error {
			got, err := n.connect(t, from, time.Second)
			return cluster.Expect(got == want, "it went through %q: %v\n%s", got, err, n.renewer.Log())
		})
	}
	t.Logf("through %s after %s", want, time.Since(start).Round(100*time.Millisecond))
}

func (n *redirectedNode) wantOthersKeptOut(t *testing.T) {
	t.Helper()
	n.await(t, viaKubeProxy, n.neighbour)
	if conn, err := n.neighbour.dial(n.listener, 500*time.Millisecond); err == nil {
		conn.Close()
		t.Error("another machine reached the proxy's address for pods")
	}
}

// startKubeProxy runs the real one, in nftables mode.
func startKubeProxy(t *testing.T, c *cluster.Cluster) {
	program := cluster.Program(t, programs.KubeProxy)
	c.ServeAdvertised(t)
	nodes := c.Servers[0].Admin.CoreV1().Nodes()
	node := must(nodes.Create(t.Context(), &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "redirected-"},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "198.51.100.1"}}},
	}, metav1.CreateOptions{}))(t)
	t.Cleanup(func() { cluster.Must(t, nodes.Delete(context.Background(), node.Name, metav1.DeleteOptions{})) })
	afterwards(t, "for family in ip ip6; do nft add table $family kube-proxy; nft delete table $family kube-proxy; done")
	// With these zeros it changes no setting of the machine's.
	cluster.Spawn(t, "kube-proxy", program, "--kubeconfig="+c.Kubeconfig(t), "--hostname-override="+node.Name, "--proxy-mode=nftables", "--oom-score-adj=0",
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0", "--healthz-bind-address=", "--metrics-bind-address=")
}

func TestPodsAreLedToTheProxyWhileItServes(t *testing.T) {
	t.Setenv("PATH", os.Getenv("PATH")+":"+filepath.Dir(cluster.RequireNFTables(t)))
	c, host := shared(t), peer{}
	cluster.Must(t, redirect.Supported(t.Context(), redirect.Exec))
	startKubeProxy(t, c)
	n := startRedirectedNode(t, c, "10.96.0.1:443", "10.244.0.0/24", "198.51.100.0/24")
	look := func(t *testing.T) redirect.State { return must(redirect.Look(t.Context(), redirect.Exec))(t) }

	t.Run("ahead of kube-proxy, and only for this node", func(t *testing.T) {
		n.wantOthersKeptOut(t)
		n.await(t, viaProxy, n.pod, host)
		for range 10 {
			if got, err := n.connect(t, n.pod, cluster.Patience); got != viaProxy && look(t).InForce {
				t.Errorf("the pod went through %q: %v", got, err)
			}
		}
	})
	t.Run("a firewall's reload", func(t *testing.T) {
		for _, script := range []string{"nft delete table inet apilb", "nft flush table inet apilb", "ip address flush dev lo to " + n.listener.Addr().String()} {
			shell(t, "%s", script)
			n.await(t, viaProxy, n.pod)
		}
	})
	t.Run("the proxy hangs", func(t *testing.T) {
		resume := n.proxy.Hang()
		n.await(t, viaKubeProxy, n.pod, host)
		if look(t).InForce {
			t.Error("the rule is said to be in force")
		}
		resume()
		n.await(t, viaProxy, n.pod)
	})
	t.Run("the proxy is at its limit", func(t *testing.T) {
		// Each is held until the proxy tires of waiting for its hello.
		cluster.Eventually(t, "the renewals stop", func() error {
			for range 8 {
				if conn, err := host.dial(n.listener, time.Second); err == nil {
					t.Cleanup(func() { conn.Close() })
				}
			}
			return cluster.Expect(strings.Contains(n.renewer.Log(), "turns connections away"), "%s", n.renewer.Log())
		})
	})
	t.Run("the proxy and the renewer die together", func(t *testing.T) {
		n.await(t, viaProxy, n.pod)
		n.renewer.Kill()
		n.proxy.Kill()
		n.await(t, viaKubeProxy, n.pod, host)
		n.proxy.Start(t)
		n.renewer.Start(t)
		n.await(t, viaProxy, n.pod)
	})
	for _, verdict := range []string{"drop", "reject"} {
		t.Run("a firewall that would "+verdict+" a pod's packets to the proxy", func(t *testing.T) {
			shell(t, "nft 'table ip firewall { chain input { type filter hook input priority 0; iifname pod0 tcp dport 7445 %s; }; }'", verdict)
			afterwards(t, "nft delete table ip firewall; nft flush set inet apilb unreached")
			n.await(t, viaKubeProxy, n.pod)
			n.await(t, viaProxy, host)
			if got := look(t).Unreached; !slices.Equal(got, []netip.Addr{n.pod.address}) {
				t.Errorf("the pods that do not reach the proxy are said to be %v", got)
			}
		})
	}
	t.Run("removal", func(t *testing.T) {
		n.renewer.Stop(t)
		for range 2 {
			cluster.Must(t, redirect.RemoveTable(t.Context(), redirect.Exec))
			cluster.Must(t, redirect.RemoveAddress(t.Context(), redirect.Exec))
		}
		if left := shell(t, "nft list tables; ip address"); strings.Contains(left, "apilb") || strings.Contains(left, n.listener.Addr().String()) {
			t.Errorf("left behind:\n%s", left)
		}
		n.await(t, viaKubeProxy, n.pod, host)
	})
}

func TestPodsAreLedToTheProxyOverIPv6(t *testing.T) {
	t.Setenv("PATH", os.Getenv("PATH")+":"+filepath.Dir(cluster.RequireNFTables(t)))
	if _, err := os.Stat("/proc/net/if_inet6"); err != nil {
		cluster.Lacks(t, "the kernel has no IPv6")
	}
	c, host := shared(t), peer{}
	n := startRedirectedNode(t, c, "[fd00:10:96::1]:443", "fd00:10:244::/64", "2001:db8::/64")
	// The cluster's Service is IPv4, so this stands in for kube-proxy.
	const endpoint = "[2001:db8::1]:6443"
	cluster.NewLink(t, endpoint, c.Servers[0].Address)
	for _, hook := range []string{"prerouting", "output"} {
		shell(t, "nft 'table ip6 services { chain %s { type nat hook %[1]s priority -100; ip6 daddr %s tcp dport 443 dnat to %s; }; }'", hook, n.service.Addr(), endpoint)
	}
	afterwards(t, "nft delete table ip6 services")

	n.await(t, viaProxy, n.pod, host)
	n.wantOthersKeptOut(t)
	n.proxy.Kill()
	n.await(t, viaKubeProxy, n.pod, host)
}
