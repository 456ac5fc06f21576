package e2e

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/webhook"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// awaitProblem waits until exactly these servers have a kind of problem.
func awaitProblem(t *testing.T, x *cluster.XDS, kind apilbv1.ProblemKind, servers ...*cluster.APIServer) {
	t.Helper()
	x.AwaitStatus(t, fmt.Sprint("finds ", kind, " on ", len(servers), " servers"), func(now *status) bool {
		return !slices.ContainsFunc(now.GetServers(), func(s *apilbv1.ServerStatus) bool {
			has := slices.ContainsFunc(s.GetProblems(), func(p *apilbv1.Problem) bool { return p.GetKind() == kind })
			return has != slices.ContainsFunc(servers, func(want *cluster.APIServer) bool { return want.Advertised == s.GetName() })
		})
	})
}

// watchesOn opens a connection to one server through each sidecar. A watch ends if its connection is closed.
func watchesOn(t *testing.T, c *cluster.Cluster, x *cluster.XDS, home *cluster.APIServer) map[string]watch.Interface {
	t.Helper()
	watches, namespace := map[string]watch.Interface{}, c.Namespace(t)
	for name, start := range map[string]func(cluster.T, ...string) *cluster.Sidecar{"envoy": patientEnvoy, "proxy": cluster.Proxy} {
		sidecar := start(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, home), "--certificate-authority", c.CAFile)
		awaitServedBy(t, c, sidecar, home)
		watches[name] = must(clientFor(c.Config(sidecar.Address)).CoreV1().Services(namespace).Watch(t.Context(), metav1.ListOptions{}))(t)
		t.Cleanup(watches[name].Stop)
	}
	return watches
}

func awaitClosed(t *testing.T, watches map[string]watch.Interface, since time.Time) {
	t.Helper()
	var waiting sync.WaitGroup
	for name, w := range watches {
		waiting.Go(func() {
			select {
			case <-w.ResultChan():
				t.Logf("%s left after %v", name, time.Since(since).Round(10*time.Millisecond))
			case <-time.After(cluster.Patience):
				t.Errorf("%s stays", name)
			}
		})
	}
	waiting.Wait()
}

func stillOpen(t *testing.T, watches map[string]watch.Interface) {
	t.Helper()
	for name, w := range watches {
		select {
		case event := <-w.ResultChan():
			t.Errorf("%s closed its connection: %+v", name, event)
		default:
		}
	}
}

func metricsOf(t *testing.T, x *cluster.XDS) string {
	t.Helper()
	return must(fetch(http.DefaultClient, "http://"+x.Address+"/metrics"))(t)
}

func TestXDSServerFindsWhatAServerCannotDo(t *testing.T) {
	c := cluster.StartWithDependencies(t, 3)
	victim := c.Servers[1]

	t.Run("a certificate", func(t *testing.T) {
		x, expiry := c.XDS(t), time.Now().Add(15*time.Second).Truncate(time.Second)
		watches := watchesOn(t, c, x, victim)
		restore := victim.ServeCertificateUntil(t, expiry)
		defer restore()
		awaitPrints(t, "has a certificate that expires at "+expiry.UTC().Format("2006-01-02 15:04"), "status", "--xds-server", x.Address)
		awaitClosed(t, watches, expiry)
		awaitProblem(t, x, apilbv1.ProblemKind_PROBLEM_KIND_HANDSHAKE, victim)
		if health := server(must(x.Status(t))(t), victim).GetHealth(); health != apilbv1.Health_HEALTH_DEGRADED {
			t.Errorf("it is %v", health)
		}
		series := `server="` + victim.Advertised + `",xds_cluster="kube-apiserver"} `
		contains(t, metricsOf(t, x), `apilb_server_problem{kind="handshake",`+series+"1",
			fmt.Sprint("apilb_server_certificate_expiry_timestamp_seconds{", series, float64(expiry.Unix())))
		contains(t, c.Operate(t, x, "check").Stdout, "[fail] the apiservers take new connections", victim.Address+" fails new connections: its certificate has expired", "kubeadm certs renew")
		cluster.Eventually(t, "the problem is an Event", func() error {
			events := must(c.Servers[0].Admin.CoreV1().Events(x.Namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "reason=ServerProblem"}))(t)
			return cluster.Expect(strings.Contains(events.String(), victim.Advertised+" problem: fails new connections"), "%v", events)
		})
		t.Log("\n" + ask(t, x, "status"))
		restore()
		x.AwaitHealthy(t, c.Servers...)
		t.Log("\n" + awaitPrints(t, "no longer: fails new connections", "history", "--xds-server", x.Address).Stdout)
	})

	// Nothing keeps the servers from overwriting each other's word on whether the API is available.
	t.Run("an aggregated API", func(t *testing.T) {
		api, x := c.AggregatedAPI(t), c.XDS(t)
		watches := watchesOn(t, c, x, victim)
		began := time.Now()
		heal := cluster.LoseAggregatedAPIs.Inject(t, victim)
		awaitClosed(t, watches, began)
		// They look again every 30 s.
		cluster.Sleep(t, 40*time.Second)
		history := ask(t, x, "history")
		contains(t, history, "cannot reach the aggregated API "+api.Group+"/v1")
		if strings.Count(history, " degraded ") != 1 || strings.Count(history, "cannot reach") != 2 || strings.Contains(history, "back after") {
			t.Errorf("want one problem and one change of health in:\n%s", history)
		}
		heal()
		x.AwaitHealthy(t, c.Servers...)
	})

	t.Run("the operator's own", func(t *testing.T) {
		namespace := webhook.Allowing(t, c, registrationv1.Fail)
		x := c.XDS(t, "--checks-file="+cluster.File(t, "checks.yaml", fmt.Appendf(nil,
			"version: 1\nchecks:\n- {name: webhooks, create: /api/v1/namespaces/%s/configmaps, object: {metadata: {generateName: check-}, immutable: true}}", namespace)))
		watches := watchesOn(t, c, x, victim)
		began := time.Now()
		cluster.LoseWebhooks.Inject(t, victim)
		awaitClosed(t, watches, began)
		contains(t, ask(t, x, "status"), `fails the check "webhooks": status 500 Internal Server Error, failed calling webhook "allow.example.com"`)
		if stored := must(victim.Admin.CoreV1().ConfigMaps(namespace).List(t.Context(), metav1.ListOptions{}))(t).Items; len(stored) > 0 {
			t.Errorf("the check stored %v", stored)
		}

		// It is still better than a dead one.
		envoy := patientEnvoy(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0], c.Servers[2]), "--certificate-authority", c.CAFile)
		awaitServedBy(t, c, envoy, c.Servers[0])
		defer c.Servers[0].Hang()()
		defer c.Servers[2].Hang()()
		awaitServedBy(t, c, envoy, victim)
	})

	t.Run("KMS", func(t *testing.T) {
		c.Heal(t)
		x := c.XDS(t)
		watches := watchesOn(t, c, x, victim)
		var heals []func()
		for _, s := range c.Servers {
			heals = append(heals, cluster.FailKMSStatus.Inject(t, s))
		}
		for _, s := range c.Servers {
			s.Await(t, "is unready", func() error { return cluster.Expect(s.Ready(t.Context()) != nil, "it is ready") })
		}
		cluster.Sleep(t, 5*time.Second)
		stillOpen(t, watches)
		if t.Failed() {
			return
		}
		awaitProblem(t, x, apilbv1.ProblemKind_PROBLEM_KIND_CHECK, c.Servers...)
		heals[0]()
		heals[2]()
		awaitClosed(t, watches, time.Now())
		x.AwaitHealthy(t, c.Servers[0], c.Servers[2])
		contains(t, ask(t, x, "status"), "fails the KMS checks of /readyz")
	})
}

func TestAFullEtcdIsNamedAndLosesNoServer(t *testing.T) {
	c := shared(t)
	x, etcd := c.XDS(t), c.Etcd.Members[0]
	watches := watchesOn(t, c, x, c.Servers[1])
	member := must(etcd.Client.Status(t.Context(), etcd.URL))(t).Header.GetMemberId()
	alarm := func(action etcdserverpb.AlarmRequest_AlarmAction) {
		must(etcdserverpb.NewMaintenanceClient(etcd.Client.ActiveConnection()).Alarm(context.WithoutCancel(t.Context()),
			&etcdserverpb.AlarmRequest{Action: action, MemberID: member, Alarm: etcdserverpb.AlarmType_NOSPACE}))(t)
	}
	alarm(etcdserverpb.AlarmRequest_ACTIVATE)
	defer alarm(etcdserverpb.AlarmRequest_DEACTIVATE)
	awaitProblem(t, x, apilbv1.ProblemKind_PROBLEM_KIND_ETCD_FULL, c.Servers...)
	contains(t, ask(t, x, "status"), "3 of 3 apiservers serving", "etcd is out of space (NOSPACE) (on every working server)")
	result := c.Operate(t, x, "check")
	contains(t, result.Stdout, "[fail] etcd has space", "etcdctl alarm disarm")
	if result.Code != 1 {
		t.Errorf("check's exit code is %d", result.Code)
	}

	// The apiservers' own leases run out, so the first to renew its own lists itself alone.
	listed := must(c.Servers[0].Admin.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Watch(t.Context(), metav1.ListOptions{}))(t)
	defer listed.Stop()
	<-listed.ResultChan()
	cluster.Sleep(t, 20*time.Second)
	alarm(etcdserverpb.AlarmRequest_DEACTIVATE)
	select {
	case <-listed.ResultChan():
	case <-time.After(cluster.Patience):
		t.Fatal("no server dropped out of the EndpointSlice")
	}
	c.Heal(t)
	awaitProblem(t, x, apilbv1.ProblemKind_PROBLEM_KIND_ETCD_FULL)
	stillOpen(t, watches)
	if history := ask(t, x, "history"); regexp.MustCompile(` (lost|joined|removed|serving) `).MatchString(history) {
		t.Errorf("the members changed:\n%s", history)
	}
}

func TestTheHistoryTellsHowLongAndHowBad(t *testing.T) {
	c := shared(t)
	x := c.XDS(t, "--state-file="+filepath.Join(cluster.Dir(t), "state.json"))
	since := func(s *cluster.APIServer) time.Time { return server(must(x.Status(t))(t), s).GetSince().AsTime() }
	before := since(c.Servers[0])
	x.Stop(t)
	restarted := time.Now()
	// A process's start is known only to the second.
	cluster.Sleep(t, 2*time.Second)
	cluster.Kill.Inject(t, c.Servers[2])()
	x.Start(t)
	x.AwaitHealthy(t, c.Servers...)
	if got := since(c.Servers[0]); !got.Equal(before) {
		t.Errorf("it was healthy since %v, and now since %v", before, got)
	}
	x.AwaitStatus(t, "knows that one has restarted meanwhile", func(s *status) bool { return server(s, c.Servers[2]).GetSince().AsTime().After(restarted) })

	var resumes []func()
	for _, s := range c.Servers {
		resumes = append(resumes, s.Hang())
	}
	awaitPrints(t, "0 of 3 serving", "history", "--xds-server", x.Address)
	for _, resume := range resumes {
		resume()
	}
	x.AwaitHealthy(t, c.Servers...)
	cluster.Sleep(t, 3*time.Second) // The history is saved each second.
	x.Kill()
	x.Start(t)
	x.AwaitHealthy(t, c.Servers...)
	history := ask(t, x, "history")
	t.Log("\n" + history)
	if !regexp.MustCompile(`(?s)stopped +xds-server .*it saw nothing for \d.*0 of 3 serving.*back after \d.*with none.*was killed or crashed.*it saw nothing for`).MatchString(history) ||
		strings.Contains(history, "fails new connections") {
		t.Error("the history should have a stop, an outage and a crash, and take no hang for a problem")
	}
}
