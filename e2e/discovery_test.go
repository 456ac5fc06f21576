package e2e

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/kube"
)

func hostOf(hostPort string) string { return strings.TrimSuffix(hostPort, ":6443") }

// nameServer answers A and SRV queries with the servers that the pointer holds.
func nameServer(t *testing.T, servers *atomic.Pointer[[]*cluster.APIServer]) string {
	t.Helper()
	conn := must(net.ListenPacket("udp", "127.0.0.1:0"))(t)
	s := &dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, q := new(dns.Msg).SetReply(query), query.Question[0]
		reply.Authoritative = true
		for _, s := range *servers.Load() {
			text := fmt.Sprintf("%s SRV 0 0 6443 %s.example.", q.Name, s.Name)
			if q.Qtype != dns.TypeSRV {
				text = q.Name + " A " + hostOf(s.Advertised)
			}
			if record, err := dns.NewRR(text); err == nil && (q.Qtype == dns.TypeSRV || q.Qtype == dns.TypeA && (q.Name == "api.example." || q.Name == s.Name+".example.")) {
				reply.Answer = append(reply.Answer, record)
			}
		}
		_ = w.WriteMsg(reply)
	})}
	go func() { _ = s.ActivateAndServe() }()
	t.Cleanup(func() { conn.Close() })
	return conn.LocalAddr().String()
}

// One xds-server for each source watches the same server join, leave cleanly, join again and crash.
func TestEveryDiscoverySource(t *testing.T) {
	c := shared(t)
	namespace, file := c.Namespace(t), cluster.File(t, "servers.txt", nil)
	var listed atomic.Pointer[[]*cluster.APIServer]
	registrars := map[*cluster.APIServer]*cluster.Process{}
	announce := func(servers ...*cluster.APIServer) {
		text := "\ufeff# The apiservers\r\n"
		for _, s := range servers {
			text += "  HTTPS://" + s.Advertised + "/  zone=a\r\n"
			if registrars[s] == nil || !registrars[s].Running() {
				registrars[s] = cluster.Spawn(t, "register", cluster.Program(t, programs.APILB), "register",
					"--kubeconfig", c.KubeconfigFor(t, s, c.Token), "-n", namespace, "--advertise-address", s.Advertised, "--zone", "a", cluster.AddressMap())
			}
		}
		cluster.Must(t, os.WriteFile(file, []byte(text), 0o600))
		listed.Store(&servers)
	}
	three := slices.Clone(c.Servers)
	announce(three...)
	resolver := "--dns-server=" + nameServer(t, &listed)
	sources := map[string]*cluster.XDS{}
	for name, flags := range map[string][]string{
		"endpointslice": nil, "lease": {"--discovery=Lease"}, "static": {"--discovery=static", "--static-file=" + file},
		"A": {"--discovery=dns", "--dns-name=api.example.:6443", resolver}, "SRV": {"--discovery=dns", "--dns-name=_api._tcp.example.", resolver},
	} {
		sources[name] = c.LaunchXDS(t, cluster.IP(1), namespace, flags...)
	}
	healthy := func(servers ...*cluster.APIServer) {
		t.Helper()
		for _, x := range sources {
			x.AwaitHealthy(t, servers...)
		}
	}
	forgets := func(x *cluster.XDS, gone *cluster.APIServer) {
		t.Helper()
		x.AwaitStatus(t, "forgets "+gone.Name, func(s *status) bool { return server(s, gone) == nil })
	}
	healthy(three...)

	fourth := c.Join(t)
	announce(c.Servers...)
	healthy(c.Servers...)

	if code := registrars[fourth].Stop(t); code != 0 {
		t.Errorf("register's exit code is %d", code)
	}
	if leases := must(three[0].Admin.CoordinationV1().Leases(namespace).List(t.Context(), metav1.ListOptions{LabelSelector: kube.Prefix + "role"}))(t); len(leases.Items) != 3 {
		t.Errorf("%d Leases are left after a clean stop, want 3", len(leases.Items))
	}
	announce(three...)
	c.Retire(t, fourth)
	for _, x := range sources {
		forgets(x, fourth)
	}

	// Nobody takes a crashed server off a list, as under master-count. Only the probes and the Lease can tell.
	registrars[three[2]].Kill()
	three[2].Kill()
	healthy(three[:2]...)
	forgets(sources["lease"], three[2])
}

func TestWriteBack(t *testing.T) {
	c := cluster.Start(t, 2, "--endpoint-reconciler-type=none")
	first, second := c.Servers[0], c.Servers[1]
	cluster.Command(t, kubectl(t), "--kubeconfig", c.Kubeconfig(t), "apply", "-k", "../deploy/overlays/write-endpoints").OK(t)
	flags := []string{
		"--kubeconfig=" + c.KubeconfigFor(t, first, token(t, c, "apilb-system", "xds-server")),
		"--discovery=static", "--static-servers=" + first.Advertised + "," + second.Advertised, "--write-endpoints",
	}
	x := c.LaunchXDS(t, cluster.IP(1), "apilb-system", flags...)
	published := func(want ...string) {
		t.Helper()
		x.Await(t, fmt.Sprint("publishes ", want), func() error {
			got, err := second.Published(t.Context())
			endpoints := cluster.Command(t, kubectl(t), "--kubeconfig", c.KubeconfigFor(t, second, c.Token), "get", "endpoints", "kubernetes").Stdout
			return cluster.Expect(slices.Equal(got, want) && strings.Contains(endpoints, " "+strings.Join(want, ",")+" "), "%v, %s (%v)", got, endpoints, err)
		})
	}
	published(first.Advertised, second.Advertised)
	first.Kill()
	published(second.Advertised)

	first.Args = append(first.Args, "--endpoint-reconciler-type=lease")
	first.Start(t)
	x.AwaitLog(t, "set --endpoint-reconciler-type=none on every apiserver")
}
