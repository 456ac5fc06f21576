package e2e

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// The machine pauses with each client's first patch taken and not applied.
func TestNoObjectStepsBackInAPause(t *testing.T) {
	c := shared(t)
	cluster.RequireNFTables(t)
	run, begin := traffic.Start(t, c), make(chan struct{})
	g, clients := newGate(t, c, run.Namespace), map[string]*traffic.Client{}
	for name, config := range map[string]*rest.Config{
		"client-go": c.Config(c.Servers[0].Address), "clientlb": on(t, c, nil, c.Servers[0]).Config(), "reading": readingOn(t, c, nil).Config(),
	} {
		config.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return roundTripFunc(func(req *http.Request) (*http.Response, error) {
				select {
				case <-begin:
				case <-req.Context().Done():
				}
				return next.RoundTrip(req)
			})
		})
		clients[name] = run.Add(name, config, traffic.Mix{CountEvery: 50 * time.Millisecond, NoInformer: true})
		clients[name].StopCountingAfter(4)
	}
	open, resumeOthers := g.catch(len(clients), func() { close(begin) })
	heal := sync.OnceFunc(cluster.Pause.Inject(t, c.Servers[0]))
	defer heal()
	resumeOthers()
	open()

	for _, name := range []string{"clientlb", "reading"} {
		cluster.Eventually(t, name+" has tried again", func() error { return cluster.Expect(len(clients[name].Record().Ops) > 1, "it has not") })
		ops := clients[name].Record().Ops
		if !ops[0].Unknown || ops[1].Err == "" || ops[1].Unknown {
			t.Errorf("%s: got %+v, want an unknown outcome, and then a write that was never sent", name, ops[:2])
		}
	}
	second := clients["clientlb"].Record().Ops[1]
	if !second.Held {
		t.Errorf("got %+v, want an error that names the earlier write", second)
	}
	for name, client := range clients {
		if client.Confirmed() > 0 {
			t.Errorf("%s overtook its write in doubt", name)
		}
	}
	heal()
	for name, client := range clients {
		cluster.Eventually(t, name+" counts on", func() error { return cluster.Expect(client.DoneCounting(), "%+v", client.Record().Ops) })
	}
	run.Finish().Keeps(t, "clientlb", "reading")
}

func TestChunkedCreatesThroughTheReadingProxySurviveGoAway(t *testing.T) {
	c := shared(t)
	c.Servers[0].RestartWith(t, cluster.GoAway)
	ctx, namespace, config := t.Context(), c.Namespace(t), readingOn(t, c, nil).Config()
	config.NextProtos = []string{"http/1.1"}
	client := must(rest.HTTPClientFor(config))(t)
	const workers, each = 20, 25
	var creating sync.WaitGroup
	for range workers {
		creating.Go(func() {
			for range each {
				// net/http cannot tell this reader's length.
				body := io.MultiReader(strings.NewReader(`{"metadata":{"generateName":"chunked-"}}`))
				resp, err := client.Post(config.Host+"/api/v1/namespaces/"+namespace+"/configmaps", "application/json", body)
				if err != nil {
					t.Error(err)
					return
				}
				answer, _ := io.ReadAll(resp.Body)
				resp.Body.Close()
				if resp.StatusCode != http.StatusCreated {
					t.Errorf("%s: %s", resp.Status, answer)
					return
				}
			}
		})
	}
	creating.Wait()

	var dials atomic.Int64
	direct := c.Config(c.Servers[0].Address)
	dial := direct.Dial
	direct.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return dial(ctx, network, address)
	}
	configMaps := clientFor(direct).CoreV1().ConfigMaps(namespace)
	stored := must(configMaps.List(ctx, metav1.ListOptions{}))(t).Items
	if len(stored) != workers*each {
		t.Fatalf("%d objects exist, want %d", len(stored), workers*each)
	}
	for try := 0; dials.Load() < 2; try++ {
		if try == 2000 {
			t.Fatal("the server sends no GOAWAY, so the scenario proves nothing")
		}
		must(configMaps.Get(ctx, stored[0].Name, metav1.GetOptions{}))(t)
	}
}

// The recorder drops an Event that is answered with a Status, and repeats one whose connection broke.
func TestAnEventRecordedInAnOutageArrivesAfterwards(t *testing.T) {
	c := shared(t)
	namespace, links := c.Namespace(t), map[string]string{}
	var endpoints []string
	for _, s := range c.Servers {
		links[s.Address] = cluster.Address(cluster.IP(6))
		endpoints = append(endpoints, "https://"+links[s.Address])
	}
	// Without its links, the proxy finds every server's port closed.
	connect := func(t *testing.T) {
		for server, link := range links {
			cluster.NewLink(t, link, server)
		}
	}
	var posts atomic.Int64
	config := c.ReadingProxy(t, "--xds-server", cluster.Address(cluster.IP(9)), "--apiserver-endpoints", strings.Join(endpoints, ",")).Config()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			resp, err := next.RoundTrip(req)
			if req.Method == http.MethodPost {
				posts.Add(1)
			}
			return resp, err
		})
	})
	events := clientFor(config).CoreV1().Events("")
	t.Run("before the outage", func(t *testing.T) {
		connect(t)
		cluster.Eventually(t, "the proxy works", func() error {
			_, err := events.List(t.Context(), metav1.ListOptions{Limit: 1})
			return err
		})
	})

	broadcaster := record.NewBroadcaster(record.WithContext(t.Context()), record.WithSleepDuration(3*time.Second))
	defer broadcaster.Shutdown()
	broadcaster.StartRecordingToSink(&coreclient.EventSinkImpl{Interface: events})
	pod := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: namespace, Name: "p"}
	broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "test"}).Event(pod, corev1.EventTypeNormal, "Started", "in the outage")
	cluster.Eventually(t, "the recorder has tried", func() error { return cluster.Expect(posts.Load() > 0, "it has not") })
	stored := func() []corev1.Event {
		return must(c.Servers[0].Admin.CoreV1().Events(namespace).List(t.Context(), metav1.ListOptions{}))(t).Items
	}
	if len(stored()) > 0 {
		t.Fatal("the Event arrived at once, so the scenario proves nothing")
	}
	connect(t)
	cluster.Eventually(t, "the Event arrives", func() error {
		return cluster.Expect(len(stored()) == 1, "it has not, after %d tries", posts.Load())
	})
}
