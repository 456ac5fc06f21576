package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/e2e/webhook"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// awaitStreamsOn waits until the proxies have at least so many watches open on a server, and none on another.
func awaitStreamsOn(t *testing.T, x *cluster.XDS, on *cluster.APIServer, least int) {
	t.Helper()
	x.AwaitStatus(t, "has every watch on "+on.Name, func(status *apilbv1.GetStatusResponse) bool {
		var here, all uint64
		for _, s := range status.GetServers() {
			all += s.GetOpenStreams()
			if s.GetAddress() == on.Address {
				here = s.GetOpenStreams()
			}
		}
		return here == all && int(here) >= least
	})
}

// longestGap is the true time between two events, with no allowance for a busy machine.
func longestGap(events []traffic.Event, from, to time.Time) (longest time.Duration) {
	for i := 1; i < len(events); i++ {
		if events[i].At.After(from) && events[i-1].At.Before(to) {
			longest = max(longest, events[i].At.Sub(events[i-1].At))
		}
	}
	return longest
}

func TestEveryLanguageIsReadThroughEachFault(t *testing.T) {
	c := shared(t)
	cluster.RequireNFTables(t)
	x, run, creates, first := c.XDS(t), traffic.Start(t, c), webhook.Lingering(t, c), c.Servers[0]
	node, newToken := readingOn(t, c, x), adminAccount(t, c, run.Namespace)
	var operators []foreignOperator
	for _, l := range languages {
		kubeconfig := []string{"env", "KUBECONFIG=" + node.Kubeconfig(t, c.KubeconfigFor(t, first, newToken()))}
		kubelets, sidecars := newAccountVolume(t, run.Namespace, newToken(), c.CA.Cert), cluster.Dir(t)
		sidecar := readingOn(t, c, x, "--reading-listen", cluster.Address("127.0.0.1"),
			"--trust-bundle", filepath.Join(sidecars, "ca.crt"), "--service-account-dir", string(kubelets))
		pod := accountVolume(sidecars).pod(t, sidecar.ReadingAddress)
		operators = append(operators, l.start(t, "kubeconfig", kubeconfig, run.Namespace, creates), l.start(t, "in-cluster", pod, run.Namespace, creates))
	}
	awaitOperators(t, operators...)

	type window struct {
		fault    string
		from, to time.Time
	}
	var windows []window
	for _, fault := range []cluster.Fault{cluster.Hang, cluster.BlackHole, cluster.Kill} {
		awaitStreamsOn(t, x, first, len(operators))
		run.Add("plain in a "+fault.Name, c.Config(first.Address), traffic.Mix{ReadEvery: time.Second})
		run.Await()
		from := time.Now()
		heal := fault.Inject(t, first)
		run.Outlast()
		awaitOperators(t, operators...)
		windows = append(windows, window{fault.Name, from, time.Now()})
		heal()
	}
	awaitOperators(t, operators...)
	h := run.Finish()
	for _, o := range operators {
		o.Kill()
		h.Records = append(h.Records, o.record(t))
	}
	for _, made := range must(first.Admin.CoreV1().ConfigMaps(creates).List(t.Context(), metav1.ListOptions{}))(t).Items {
		h.Applied[made.Data["token"]]++
	}

	for _, w := range windows {
		if h.Between("plain in a "+w.fault, w.from, w.to).Broken() == nil {
			t.Errorf("plain client-go came through the %s, so the scenario proves nothing", w.fault)
		}
		for _, r := range h.Records {
			if !strings.HasPrefix(r.Group, "plain") || r.Group == "plain in a "+w.fault {
				s := h.Between(r.Group, w.from.Add(-time.Second), w.to)
				t.Logf("%-10s %-21s longest gap %5d ms, slowest read %5d ms, %d of %d reads and %d of %d creates failed", w.fault, r.Group,
					longestGap(r.Events, w.from, w.to).Milliseconds(), s.Slowest.Milliseconds(), s.FailedReads, s.Reads, s.FailedWrites, s.Writes)
			}
		}
	}
	inDoubt := 0
	for _, o := range operators {
		// From the first fault on, since ten programs that start at once keep each other waiting.
		if err := h.Between(o.Name, windows[0].from.Add(-time.Second), h.End).Broken(); err != nil {
			t.Errorf("%s: %v", o.Name, err)
		}
		if slices.ContainsFunc(o.record(t).Ops, func(op traffic.Op) bool { return op.Unknown && h.Applied[op.Token] > 0 }) {
			inDoubt++
		}
	}
	t.Logf("%d of %d operators lost the answer to a create that was applied", inDoubt, len(operators))
	if inDoubt == 0 {
		t.Error("no create was applied and lost its answer, so no client was tempted to repeat one")
	}
}

// The proxy listens on an address that the apiserver's certificate has, as 127.0.0.1 is where kubeadm's certSANs name it.
func TestEveryLanguageIsPassedThroughAtAnAddressInTheCertificate(t *testing.T) {
	c := shared(t)
	run, listen := traffic.Start(t, c), cluster.Address(c.Servers[0].IP)
	cluster.Proxy(t, "--listen", listen, "--xds-server", cluster.Address(cluster.IP(9)), "--apiserver-endpoints", c.Servers[0].Address)
	written := cluster.APILB(t, "kubeconfig", "--kubeconfig", c.KubeconfigFor(t, c.Servers[1], c.Token), "--sidecar", listen)
	contains(t, written.Stderr, "certificate has "+c.Servers[0].IP, "--sidecar-ca")
	var operators []foreignOperator
	for _, l := range languages {
		under := []string{"env", "KUBECONFIG=" + cluster.File(t, "kubeconfig", []byte(written.OK(t)))}
		operators = append(operators, l.start(t, "passed", under, run.Namespace, run.Namespace))
	}
	// One at a time is stopped, since nothing here slows its creates.
	for _, o := range operators {
		awaitOperators(t, o)
		o.Kill()
	}
}

func TestAGoProgramGivenTheServerIsRead(t *testing.T) {
	c := shared(t)
	proxy := readingOn(t, c, nil)
	kubeconfig := proxy.Kubeconfig(t, c.Kubeconfig(t))
	if text := string(must(os.ReadFile(kubeconfig))(t)); strings.Contains(text, "tls-server-name") {
		t.Error("the kubeconfig has a TLS name")
	}
	contains(t, cluster.Command(t, kubectl(t), "--kubeconfig", kubeconfig, "--server", "https://"+proxy.ReadingAddress, "get", "namespaces").OK(t), "kube-system")
	// OpenSSL applies the name constraints of a trusted CA, as Go does.
	contains(t, cluster.Command(t, "openssl", "s_client", "-connect", proxy.ReadingAddress, "-noservername", "-CAfile", proxy.CAFile,
		"-verify_ip", "::1", "-x509_strict", "-verify_return_error").OK(t), "Verification: OK")
}
