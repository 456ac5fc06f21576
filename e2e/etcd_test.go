package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/xds"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/etcdlb"
	"github.com/apilb/apilb/internal/etcd/tunnel"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// etcdRig is a three-member etcd, with a pod for each member in the shared cluster.
type etcdRig struct {
	*cluster.Etcd
	c    *cluster.Cluster
	ca   *testpki.Pair
	k    *cluster.Kubelet
	pods []string
}

func newEtcdRig(t *testing.T) *etcdRig {
	t.Helper()
	r := &etcdRig{c: shared(t), ca: testpki.NewCA("etcd")}
	r.Etcd, r.k = cluster.StartEtcd(t, 3, r.ca), r.c.Kubelet(t)
	r.pods = r.k.EtcdPods(t, r.Members...)
	return r
}

func (r *etcdRig) open(t *testing.T, options etcdlb.Options) *clientv3.Client {
	t.Helper()
	options.TLS = r.TLS
	client := must(etcdlb.New(t.Context(), options))(t)
	t.Cleanup(func() { client.Close() })
	return client
}

// steady starts clients that were each told of one member, both ways. They write
// new keys, read, and watch. progress waits until all do so, and finish judges them.
func (r *etcdRig) steady(t *testing.T) (progress, finish func()) {
	t.Helper()
	ctx, stop := context.WithTimeout(t.Context(), 10*time.Minute)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	t.Cleanup(stop)
	type record struct {
		client         *clientv3.Client
		acked          sync.Map
		wrote, watched atomic.Int64
	}
	var records []*record
	tunnels := on(t, r.c, nil, r.c.Servers[0]).Config()
	for i, options := range []etcdlb.Options{
		{Endpoints: r.URLs()[:1]},
		{Endpoints: r.URLs()[1:2]},
		{Endpoints: r.URLs()[2:]},
		{Endpoints: r.pods[:1], Kubernetes: tunnels},
		{Selector: "component=etcd", PodNamespace: r.k.Namespace, Kubernetes: tunnels},
	} {
		options.ID = fmt.Sprint("client-", i)
		rec := &record{client: r.open(t, options)}
		records = append(records, rec)
		rec.watched.Store(must(rec.client.Get(ctx, "k"))(t).Header.GetRevision())
		running.Go(func() {
			for batch := range rec.client.Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(rec.watched.Load()+1)) {
				for _, event := range batch.Events {
					if last := rec.watched.Swap(event.GetKv().GetModRevision()); event.GetKv().GetModRevision() != last+1 {
						t.Errorf("client %d saw revision %d after %d", i, event.GetKv().GetModRevision(), last)
					}
				}
			}
			if ctx.Err() == nil {
				t.Errorf("the watch of client %d ended", i)
			}
		})
		running.Go(func() {
			for n := 0; ctx.Err() == nil; n++ {
				key := fmt.Sprint("k/", i, "/", n)
				if resp, err := rec.client.Put(ctx, key, "v"); err == nil {
					rec.acked.Store(key, true)
					rec.wrote.Store(resp.Header.GetRevision())
				} else if ctx.Err() == nil && !etcdlb.IsOutcomeUnknown(err) {
					t.Errorf("client %d: a write failed: %v", i, err)
				}
				if _, err := rec.client.Get(ctx, key); err != nil && ctx.Err() == nil {
					t.Errorf("client %d: a read failed: %v", i, err)
				}
				time.Sleep(50 * time.Millisecond)
			}
		})
	}
	progress = func() {
		t.Helper()
		now := must(records[0].client.Get(ctx, "k"))(t).Header.GetRevision()
		for i, rec := range records {
			cluster.Eventually(t, fmt.Sprint("client ", i, " writes and watches"), func() error {
				return cluster.Expect(rec.wrote.Load() > now+10 && rec.watched.Load() > now+10, "at %d and %d of %d", rec.wrote.Load(), rec.watched.Load(), now)
			})
		}
	}
	return progress, func() {
		stop()
		running.Wait()
		versions := map[string]int64{}
		for _, kv := range must(records[0].client.Get(t.Context(), "k/", clientv3.WithPrefix()))(t).Kvs {
			versions[string(kv.GetKey())] = kv.GetVersion()
			if kv.GetVersion() != 1 {
				t.Errorf("%s was written %d times", kv.GetKey(), kv.GetVersion())
			}
		}
		for _, rec := range records {
			for key := range rec.acked.Range {
				if versions[key.(string)] == 0 {
					t.Errorf("%s was acknowledged and lost", key)
				}
			}
		}
	}
}

func TestEtcdThroughFaults(t *testing.T) {
	r := newEtcdRig(t)
	progress, finish := r.steady(t)
	progress()
	kill := func(m *cluster.EtcdMember) func() { m.Kill(); return func() { m.Start(t) } }
	for _, fault := range []struct {
		leader bool
		inject func(*cluster.EtcdMember) func()
	}{
		{false, kill},
		{true, kill},
		{false, func(m *cluster.EtcdMember) func() { return m.Hang() }},
		{true, func(m *cluster.EtcdMember) func() { return r.Partition(t, m) }},
	} {
		victim, followers := r.Roles(t)
		if !fault.leader {
			victim = followers[0]
		}
		heal := fault.inject(victim)
		progress()
		heal()
		victim.AwaitReady(t)
	}
	r.c.Servers[0].Kill()
	progress()
	finish()
}

func TestEtcdMembersAreAllReplaced(t *testing.T) {
	r := newEtcdRig(t)
	progress, finish := r.steady(t)
	admin, first := r.open(t, etcdlb.Options{Endpoints: r.URLs()}), slices.Clone(r.Members)
	for range 2 {
		m := r.Plan()
		added := must(admin.MemberAddAsLearner(t.Context(), []string{m.PeerURL}))(t)
		r.Join(t, m, added)
		r.k.EtcdPods(t, m)
		if slices.Contains(admin.Endpoints(), m.Address) {
			t.Error("a learner is in use")
		}
		cluster.Eventually(t, "it is promoted", func() error { _, err := admin.MemberPromote(t.Context(), added.Member.GetID()); return err })
		progress()
	}

	// The example removes the first members, starting with whichever leads.
	dir := cluster.Dir(t)
	example := filepath.Join(dir, "example")
	cluster.Command(t, "GOPROXY=off", "go", "build", "-C", programs.Root(), fmt.Sprint("-race=", programs.Race), "-o", example, "./examples/etcd-remove-member").OK(t)
	caFile, _ := r.ca.Write(dir, "ca")
	cert, key := r.ca.Issue("operator").Write(dir, "client")
	for _, m := range first {
		must(admin.MoveLeader(t.Context(), must(admin.Status(t.Context(), m.Name))(t).Header.GetMemberId()))(t)
		out := cluster.Command(t, "KUBECONFIG="+r.c.Kubeconfig(t), example, "--namespace", r.k.Namespace, "--cacert", caFile, "--cert", cert, "--key", key, m.Name)
		contains(t, out.OK(t), "moved leadership to ", "removed "+m.Name)
		m.Kill()
		progress()
	}
	finish()
}

func TestEtcdMembersChangeTheirClientURLs(t *testing.T) {
	e := cluster.StartEtcd(t, 3, nil)
	client := must(etcdlb.New(t.Context(), etcdlb.Options{Endpoints: e.URLs()}))(t)
	defer client.Close()
	for _, m := range e.Members {
		m.Move(t)
		cluster.Eventually(t, "the client follows "+m.Name, func() error {
			return cluster.Expect(slices.Contains(client.Endpoints(), m.Address), "it uses %v, and not %s", client.Endpoints(), m.Address)
		})
	}
	must(client.Put(t.Context(), "k", "v"))(t)
}

func TestEtcdLeaderCalls(t *testing.T) {
	r := newEtcdRig(t)
	ctx := t.Context()
	service := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "etcd"}, Spec: corev1.ServiceSpec{
		Selector: map[string]string{"component": "etcd"}, Ports: []corev1.ServicePort{{Port: 2379}},
	}}
	must(r.c.Servers[0].Admin.CoreV1().Services(r.k.Namespace).Create(ctx, service, metav1.CreateOptions{}))(t)
	client := r.open(t, etcdlb.Options{Endpoints: []string{"portforward://etcd." + r.k.Namespace + ".service:2379"}, Kubernetes: r.c.Config(r.c.Servers[0].Address)})
	idOf := func(m *cluster.EtcdMember) uint64 { return must(m.Client.Status(ctx, m.URL))(t).Header.GetMemberId() }
	leader, followers := r.Roles(t)
	for _, m := range r.Members {
		if got := must(client.Get(etcdlb.WithMember(ctx, m.Name), "k"))(t).Header.GetMemberId(); got != idOf(m) {
			t.Errorf("%s was asked for, and %x answered", m.Name, got)
		}
	}
	if got := must(client.Get(etcdlb.WithLeader(ctx), "k"))(t).Header.GetMemberId(); got != idOf(leader) {
		t.Errorf("%x answered for the leader", got)
	}
	want := idOf(followers[0])
	leader.Kill()
	must(client.MoveLeader(ctx, want))(t)
	if now, _ := r.Roles(t); now != followers[0] {
		t.Errorf("%s leads", now.Name)
	}

	// A member of another cluster among the endpoints is outvoted.
	other := cluster.StartEtcd(t, 1, r.ca)
	mixed := r.open(t, etcdlb.Options{Endpoints: []string{other.Members[0].URL, followers[0].URL, followers[1].URL}})
	if slices.Contains(mixed.Endpoints(), other.Members[0].Address) {
		t.Errorf("it uses %v", mixed.Endpoints())
	}
}

func TestEtcdBadInputAndTunnels(t *testing.T) {
	r := newEtcdRig(t)
	config, stranger := r.c.Config(r.c.Servers[0].Address), testpki.NewCA("stranger")
	forbidden := r.c.Config(r.c.Servers[0].Address)
	forbidden.Impersonate.UserName = "nobody"
	r.k.Pod(t, "empty", cluster.Address(cluster.IP(9)), nil)
	pod := func(name string) []string {
		return []string{"portforward://" + name + "." + r.k.Namespace + ".pod:2379"}
	}
	for want, options := range map[string]etcdlb.Options{
		"use pod or service":               {Endpoints: []string{"portforward://a.b.deployment:2379"}, Kubernetes: config},
		`pods "gone" not found`:            {Endpoints: pod("gone"), Kubernetes: config, TLS: r.TLS},
		"connection refused":               {Endpoints: pod("empty"), Kubernetes: config, TLS: r.TLS},
		`resource "pods/portforward"`:      {Endpoints: r.pods, Kubernetes: forbidden, TLS: r.TLS},
		"signed by unknown authority":      {Endpoints: r.pods, Kubernetes: config, TLS: stranger.Config(r.ca.Issue("client"))},
		"accepts the client certificate":   {Endpoints: r.URLs(), TLS: r.ca.Config(stranger.Issue("client"))},
		`matches "component=none" and has`: {Selector: "component=none", Kubernetes: config},
	} {
		if _, err := etcdlb.New(t.Context(), options); err == nil || errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}

	noWebSocket := r.c.Config(r.c.Servers[0].Address)
	noWebSocket.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			if req.Method == http.MethodGet {
				req.URL.Path = "/refused"
			}
			return next.RoundTrip(req)
		})
	})
	cluster.Eventually(t, "the failures left no tunnel", func() error { return cluster.Expect(r.k.Tunnels.Load() == 0, "%d", r.k.Tunnels.Load()) })
	before := goleak.IgnoreCurrent()
	for _, config := range []*rest.Config{config, noWebSocket} {
		conn := must(tunnel.Dial(t.Context(), config, r.k.Namespace, "etcd-"+r.Members[0].Name, 2379))(t)
		cluster.Must(t, conn.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("a read past its deadline gave %v", err)
		}
		// etcd hangs up on what is not TLS, while more of it is on the way.
		cluster.Must(t, conn.SetDeadline(time.Now().Add(cluster.Patience)))
		if _, err := conn.Write(make([]byte, 256<<20)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("a write to a pod that has hung up gave %v", err)
		}
		conn.Close()
		client := r.open(t, etcdlb.Options{Endpoints: r.pods, Kubernetes: config})
		must(client.Put(t.Context(), "k", "v"))(t)
		client.Close()
	}
	cluster.Eventually(t, "nothing is left", func() error {
		// The stand-in kubelet is in this process too, and the links to etcd.
		return errors.Join(cluster.Expect(r.k.Tunnels.Load() == 0, "%d tunnels", r.k.Tunnels.Load()), goleak.Find(before,
			goleak.IgnoreAnyFunction("net/http.(*conn).serve"), goleak.IgnoreAnyFunction("github.com/apilb/apilb/e2e/cluster.(*Link).pump"),
			goleak.IgnoreAnyFunction("github.com/apilb/apilb/e2e/cluster.(*Link).pump.func1")))
	})
}

func TestEtcdThroughXDS(t *testing.T) {
	r := newEtcdRig(t)
	dir, ctx := cluster.Dir(t), t.Context()
	caFile, _ := r.ca.Write(dir, "ca")
	cert, key := r.ca.Issue("xds-server").Write(dir, "client")
	x := r.c.XDS(t, "--etcd-servers="+r.URLs()[0], "--etcd-cafile="+caFile, "--etcd-certfile="+cert, "--etcd-keyfile="+key)
	shows := func(healthy int) {
		t.Helper()
		leader, _ := r.Roles(t)
		x.Await(t, "shows the members and the leader", func() error {
			_, table, _ := strings.Cut(cluster.APILB(t, "status", "--xds-server", x.Address).OK(t), "ETCD MEMBER")
			return cluster.Expect(strings.Count(table, " healthy") == healthy && regexp.MustCompile(leader.Address+` +healthy +leader`).MatchString(table), "%s", table)
		})
	}
	shows(3)

	byName := r.TLS.Clone()
	byName.ServerName = "localhost"
	resolver := must(xds.NewXDSResolverWithConfigForTesting(must(os.ReadFile(x.Bootstrap))(t)))(t)
	var clients []pb.KVClient
	for _, target := range []string{"xds:///etcd", cluster.Envoy(t, "--xds-server", x.Address, "--cluster", "etcd").Address} {
		conn := must(grpc.NewClient(target, grpc.WithResolvers(resolver), grpc.WithTransportCredentials(credentials.NewTLS(byName)), grpc.WithAuthority("localhost")))(t)
		defer conn.Close()
		clients = append(clients, pb.NewKVClient(conn))
	}
	clients = append(clients, pb.NewKVClient(r.open(t, etcdlb.Options{Bootstrap: x.Bootstrap}).ActiveConnection()))
	work := func() {
		t.Helper()
		for i, client := range clients {
			cluster.Eventually(t, fmt.Sprint("client ", i, " reads"), func() error { _, err := client.Range(ctx, &pb.RangeRequest{Key: []byte("k")}); return err })
		}
	}
	work()
	leader, _ := r.Roles(t)
	leader.Kill()
	shows(2)
	work()

	// gRPC reaches the apiservers too, which answer it with an HTTP error.
	toAPIServer := r.c.CA.Config(nil)
	toAPIServer.ServerName = cluster.SharedName
	conn := must(grpc.NewClient("xds:///kube-apiserver", grpc.WithResolvers(resolver), grpc.WithTransportCredentials(credentials.NewTLS(toAPIServer)), grpc.WithAuthority(cluster.SharedName)))(t)
	defer conn.Close()
	_, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{}, grpc.WaitForReady(true))
	contains(t, fmt.Sprint(err), "403")
	x.AwaitStatus(t, "has four clients that accept everything", func(s *status) bool { return s.GetClientCount() == 4 && s.GetStaleClientCount() == 0 })
	contains(t, must(fetch(http.DefaultClient, "http://"+x.Address+"/metrics"))(t), "apilb_xds_nacks_total 0")
}
