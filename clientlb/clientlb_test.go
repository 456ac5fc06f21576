package clientlb_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/anypb"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/pkg/snapshot/build"
)

const sharedName = "kubernetes.default.svc"

func (r *rig) awaitPreferred(url string) {
	r.t.Helper()
	eventually(r.t, "it prefers "+url, func() bool { return r.lb.Status().Preferred == url })
}

// awaitWrite is for tests with a control plane. They run on the real clock, where a write may pass a server that is slow to connect.
func (r *rig) awaitWrite(f *fake) {
	r.t.Helper()
	eventually(r.t, "a write reaches "+f.URL, func() bool {
		if _, err := r.do(http.MethodPost, podsPath, nil); err != nil {
			r.t.Fatal(err)
		}
		return slices.Equal(f.seen(), []string{"POST"})
	})
}

func TestWhatAnAdvertisedServerMustProve(t *testing.T) {
	for name, test := range map[string]struct {
		proves  string
		change  func(*rest.Config)
		reached bool
	}{
		"the shared name":          {proves: sharedName, reached: true},
		"the configured host":      {proves: "api.example", reached: true},
		"its own address":          {proves: "127.0.0.1"},
		"tls-server-name":          {"chosen", func(c *rest.Config) { c.ServerName = "chosen" }, true},
		"not tls-server-name":      {sharedName, func(c *rest.Config) { c.ServerName = "chosen" }, false},
		"anything, with no checks": {sharedName, func(c *rest.Config) { c.CAData, c.Insecure = nil, true }, false},
		"anything, through a stranger's transport": {"127.0.0.1", func(c *rest.Config) {
			c.Transport, c.CAData = roundTripFunc((&http.Transport{TLSClientConfig: ca.Config(nil), DialContext: c.Dial}).RoundTrip), nil
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			// The configured server has no shared name, as one behind a gateway that ends TLS.
			advertised, configured := newFake(t, test.proves), newFake(t, "api.example", "chosen")
			config := configFor("https://api.example")
			config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
				return dial(ctx, network, strings.Replace(address, "api.example:443", configured.address(), 1))
			}
			if test.change != nil {
				test.change(config)
			}
			r := open(t, config, clientlb.Options{Bootstrap: testxds.Start(t, testxds.Member(advertised.address())).Bootstrap})
			if !config.Insecure {
				r.awaitPreferred(advertised.URL)
			}
			if test.reached {
				r.awaitWrite(advertised)
				return
			}
			if _, err := r.do(http.MethodPost, podsPath, nil); err != nil {
				t.Error(err)
			}
			expectSeen(t, advertised)
		})
	}
}

func TestTheKubeletBesideTheConfiguredServerGetsNothing(t *testing.T) {
	configured, kubelet := newFake(t, "192.0.2.1"), newFake(t, "192.0.2.1")
	config := configFor("https://192.0.2.1")
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		return dial(ctx, network, strings.Replace(address, "192.0.2.1:443", configured.address(), 1))
	}
	r := open(t, config, clientlb.Options{Bootstrap: testxds.Start(t, testxds.Member(kubelet.address())).Bootstrap})
	r.awaitPreferred(kubelet.URL)
	r.expect(podPath, object("1"))
	expectSeen(t, kubelet)
}

func TestAWatchLeavesASilentServerForOneThatOnlyTheControlPlaneDoubts(t *testing.T) {
	silent, doubted := newFake(t, sharedName), newFake(t, sharedName)
	member := testxds.Member(doubted.address())
	member.Health = balancer.Unhealthy
	r := open(t, configFor(silent.URL), clientlb.Options{Bootstrap: testxds.Start(t, testxds.Member(silent.address()), member).Bootstrap})
	eventually(t, "it has the endpoints", func() bool { return r.lb.Status().ControlPlane.Connected })
	silent.set(then(event("ADDED", "6"), hang))
	silent.setReady(hang)
	doubted.set(from(reply(200, event("ADDED", "6")+event("ADDED", "7")), reply(200, event("ADDED", "7"))))
	r.expect(podsPath+"?watch=true&resourceVersion=5", event("ADDED", "6")+event("ADDED", "7"))
}

func TestAStartingServersRefusalIsNoAnswerWhileAnyOtherIsUntried(t *testing.T) {
	starting, doubted := newFake(t, sharedName), newFake(t, sharedName)
	starting.set(reply(403, ""))
	starting.setReady(reply(403, ""))
	member := testxds.Member(doubted.address())
	member.Health = balancer.Unhealthy
	r := open(t, configFor(starting.URL), clientlb.Options{Bootstrap: testxds.Start(t, testxds.Member(starting.address()), member).Bootstrap})
	eventually(t, "it has the endpoints", func() bool { return r.lb.Status().ControlPlane.Connected })
	r.expect(podPath, object("1"))
}

// script is a control plane that sends what it is given, and reports each answer.
type script struct {
	adsv3.UnimplementedAggregatedDiscoveryServiceServer
	updates chan snapshot.Snapshot
	answers chan *adsv3.DiscoveryRequest
}

func (s *script) StreamAggregatedResources(stream adsv3.AggregatedDiscoveryService_StreamAggregatedResourcesServer) error {
	for n := 1; ; n++ {
		var update snapshot.Snapshot
		select {
		case update = <-s.updates:
		case <-stream.Context().Done():
			return nil
		}
		body, _ := anypb.New(build.LoadAssignment(update))
		err := stream.Send(&adsv3.DiscoveryResponse{TypeUrl: xdsproto.EndpointType, VersionInfo: fmt.Sprint(n), Nonce: fmt.Sprint(n), Resources: []*anypb.Any{body}})
		var req *adsv3.DiscoveryRequest
		for err == nil && req.GetResponseNonce() != fmt.Sprint(n) {
			req, err = stream.Recv()
		}
		if err != nil {
			return err
		}
		s.answers <- req
	}
}

func TestInvalidAndEmptyUpdatesAreNACKed(t *testing.T) {
	s := &script{updates: make(chan snapshot.Snapshot), answers: make(chan *adsv3.DiscoveryRequest)}
	_, bootstrap, stop := testxds.Serve(t, func(g *grpc.Server) { adsv3.RegisterAggregatedDiscoveryServiceServer(g, s) })
	configured, advertised := newFake(t, "127.0.0.1"), newFake(t, sharedName)
	r := open(t, configFor(configured.URL), clientlb.Options{Bootstrap: bootstrap, AddressMap: map[string]string{"192.0.2.1:6443": advertised.address()}})
	r.expect(podPath, object("1"))
	expectSeen(t, configured, "GET")
	for _, step := range []struct {
		members []snapshot.Member
		reason  string
	}{{[]snapshot.Member{testxds.Member("192.0.2.1:6443")}, ""}, {nil, "no endpoints"}, {[]snapshot.Member{testxds.Member("192.0.2.2:0")}, "needs a port"}} {
		s.updates <- snapshot.Snapshot{Name: snapshot.APIServers, Members: step.members}
		answer := <-s.answers
		if got := answer.GetErrorDetail().GetMessage(); answer.GetVersionInfo() != "1" || (got == "") != (step.reason == "") || !strings.Contains(got, step.reason) {
			t.Errorf("got %v, want version 1 and the reason %q", answer, step.reason)
		}
	}
	stop()
	eventually(t, "it has lost the control plane", func() bool { return !r.lb.Status().ControlPlane.Connected })
	r.awaitWrite(advertised)
}

func TestBadOptions(t *testing.T) {
	for want, options := range map[string]clientlb.Options{
		"xDS bootstrap /no/such.json":   {Bootstrap: "/no/such.json"},
		"client, none, local, resource": {Affinity: "sticky"},
		"--apiserver-endpoints":         {Servers: []string{"https://a:x"}},
		"credentials in plaintext":      {Servers: []string{"http://a:1"}},
		"ADVERTISED=REACHABLE":          {AddressMap: map[string]string{"a": ""}},
	} {
		if _, err := clientlb.New(t.Context(), configFor("https://127.0.0.1:1"), options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestMetrics(t *testing.T) {
	simulate(t, func(t *testing.T) {
		registry := prometheus.NewPedanticRegistry()
		r := newRig(t, clientlb.Options{Registerer: registry})
		r.a.kill()
		r.expect(podPath, object("1"))
		families, err := registry.Gather()
		var got []string
		for _, family := range families {
			got = append(got, strings.TrimPrefix(family.GetName(), "apilb_client_"))
		}
		want := "failovers_total hedges_total outcomes_unknown_total requests_total retries_total server_healthy watch_moves_total watches xds_connected"
		if err != nil || strings.Join(got, " ") != want {
			t.Errorf("got %v, %v", got, err)
		}
		r.lb.Close()
		if families, _ := registry.Gather(); len(families) > 0 {
			t.Error("metrics outlive Close")
		}
		r.expect(podPath, object("1"))
	})
}

func ExampleOptions_AddFlags() {
	var options clientlb.Options
	flags := pflag.NewFlagSet("controller", pflag.ExitOnError)
	options.AddFlags(flags)
	_ = flags.Parse([]string{"--apiserver-endpoints=https://a.example:6443,https://b.example:6443", "--apiserver-affinity=None"})

	lb, err := clientlb.New(context.Background(), &rest.Config{Host: "https://a.example:6443"}, options)
	if err != nil {
		panic(err)
	}
	defer lb.Close()
	fmt.Println(lb.Status().Affinity, "over", len(lb.Status().Servers), "servers")
	// Output: none over 2 servers
}
