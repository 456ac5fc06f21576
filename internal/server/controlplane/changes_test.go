package controlplane

import (
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/history"
	"github.com/apilb/apilb/internal/server/roster"
	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

func newPlane(t *testing.T, config Config) *ControlPlane {
	config.Cluster, config.Source = &rest.Config{Host: "https://127.0.0.1:1"}, discovery.EndpointSlice
	c, err := New(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.pool.Close)
	return c
}

func TestWhatIsRecordedAndLogged(t *testing.T) {
	var errorsLogged int
	c := newPlane(t, Config{Listed: true, Log: funcr.New(func(_, line string) { errorsLogged += strings.Count(line, `"error"=`) }, funcr.Options{})})
	p, now := c.apiservers, time.Now()
	var a server
	a.Name, a.Address = "a:1", "a:1"
	step := func(more ...server) {
		next := append([]server{a}, more...)
		p.noteChanges(now, p.servers, next)
		p.servers, now = next, now.Add(time.Second)
	}
	judge := func(h balancer.Health, reasons ...string) {
		a.verdict = health.Verdict{Health: h, Since: now}
		for _, a.verdict.Reason = range reasons {
			a.verdict.Recovering = a.verdict.Reason == "recovering"
			step()
		}
	}
	judge(balancer.Healthy, "", "")
	judge(balancer.Degraded, "for a moment")
	judge(balancer.Unhealthy, "late", "etcd", "late", "etcd", "recovering")
	judge(balancer.Healthy, "")
	a.draining, a.drainOwner, a.drainReason = true, "ops@laptop", "a new disk"
	step()
	judge(balancer.Unhealthy, "refused")
	a.draining, a.drainOwner, a.drainReason, a.operator = false, "", "", 7
	step(server{Member: snapshot.Member{Endpoint: balancer.Endpoint{Name: "b:1"}}})
	step()
	for _, from := range []string{"a:1", "invented:1"} {
		c.noteFailover(xdsserver.Failover{Client: "x", Cluster: snapshot.APIServers, Time: now, From: from, To: "invented:1", Cause: "invented"})
	}

	var got []string
	for _, change := range c.history.Newest(99) {
		got = append(got, strings.TrimSpace(fmt.Sprint(change.GetServer(), " ", history.Word(change.GetKind()), " ", change.GetCause())))
	}
	want := []string{
		"a:1 unhealthy late", "a:1 unhealthy etcd", "a:1 healthy", "a:1 drained by ops@laptop: a new disk", "a:1 unhealthy refused", "a:1 undrained by the policy",
		"a:1 policy weight 7, was 0", "b:1 joined", "b:1 removed no longer listed", "a:1 failover " + failoverCauses[otherCause],
	}
	if !slices.Equal(got, want) || errorsLogged != 2 {
		t.Errorf("got %q with %d errors logged, want %q with 2", got, errorsLogged, want)
	}
}

func TestADrainAfterACrashDoesNotExcuseIt(t *testing.T) {
	c := newPlane(t, Config{})
	c.policy.Servers = map[string]policy.Server{"a:1": {Drain: true}}
	for _, orderly := range []bool{false, true} {
		c.noteDeparture(roster.Entry{Name: "a:1", Stage: roster.Lost, Orderly: orderly})
	}
	if got := c.history.Newest(2); got[0].GetKind() != lost || got[1].GetKind() != stopped {
		t.Errorf("got %v", got)
	}
}

func TestCertificateExpiries(t *testing.T) {
	ca := testpki.NewCA("ca")
	own := ca.Issue("xds-server")
	serving := ca.Config(own)
	c := newPlane(t, Config{
		ServingTLS:  &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return serving, nil }},
		Credentials: trust.Follow(func() rest.TLSClientConfig { return rest.TLSClientConfig{CertData: own.Cert, KeyData: own.Key} }),
	})
	got, want := map[string]float64{}, float64(serving.Certificates[0].Leaf.NotAfter.Unix())
	c.certificateExpiries(func(value float64, labels ...string) { got[labels[0]] = value })
	if got["serving"] != want || got["kubeconfig"] != want {
		t.Errorf("got %v, want %v", got, want)
	}
	newPlane(t, Config{}).certificateExpiries(func(_ float64, labels ...string) { t.Errorf("%v, with no certificate", labels) })
}
