package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

const (
	rounds = 200
	// lag is how far behind the others a server is put.
	lag = 60 * time.Millisecond
	// roundRobin names a client that takes the servers in turn. It must fail, or a scenario proves nothing.
	roundRobin = "round robin"
)

// inEveryMode returns balancers that prefer the servers in their order, by affinity. change may be nil.
func inEveryMode(t *testing.T, c *cluster.Cluster, change func(*rest.Config, *clientlb.Options)) map[string]*clientlb.Balancer {
	t.Helper()
	all := map[string]*clientlb.Balancer{}
	for _, affinity := range affinities {
		config, options := c.Config(c.Servers[0].Address), optionsOn(c, nil, c.Servers[0], c.Servers[1])
		options.Affinity = affinity
		if change != nil {
			change(config, &options)
		}
		all[string(affinity)] = cluster.Balance(t, config, options)
	}
	return all
}

// withRoundRobin returns the balancers' clients, and one more that has the given config.
func withRoundRobin(c *cluster.Cluster, balancers map[string]*clientlb.Balancer, config *rest.Config) map[string]kubernetes.Interface {
	var turn atomic.Int64
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			req.Host, req.URL.Host = "", c.Servers[int(turn.Add(1))%len(c.Servers)].Address
			return next.RoundTrip(req)
		})
	})
	clients := map[string]kubernetes.Interface{roundRobin: clientFor(config)}
	for name, lb := range balancers {
		clients[name] = clientFor(lb.Config())
	}
	return clients
}

// playRounds has the clients play at once. Only round robin may fail, and it must.
func playRounds(t *testing.T, clients map[string]kubernetes.Interface, play func(id string, client kubernetes.Interface) error) {
	t.Helper()
	var playing sync.WaitGroup
	for name, client := range clients {
		playing.Go(func() {
			var failed []error
			for round := 0; round < rounds && (name != roundRobin || len(failed) == 0); round++ {
				if err := play(fmt.Sprint(strings.Fields(name)[0], "-", round), client); err != nil {
					failed = append(failed, err)
				}
			}
			if name == roundRobin && len(failed) == 0 {
				t.Error("round robin never failed, so the scenario proves nothing")
			} else if name != roundRobin && len(failed) > 0 {
				t.Errorf("%s: %d of %d rounds failed, first with: %v", name, len(failed), rounds, failed[0])
			}
		})
	}
	playing.Wait()
}

// cachedAsIs makes cached reads quick, so that a server that lags has no time to catch up.
func cachedAsIs(_ *rest.Config, options *clientlb.Options) { options.AllowStaleReads = true }

func listAs(t *testing.T, client kubernetes.Interface, user, namespace, resource string) error {
	return client.CoreV1().RESTClient().Get().Namespace(namespace).Resource(resource).Param("resourceVersion", "0").
		SetHeader("Impersonate-User", user).Do(t.Context()).Error()
}

func TestAMoveNeverTakesBackAGrant(t *testing.T) {
	c := shared(t)
	namespace := c.Namespace(t)
	bindings := c.Servers[0].Admin.RbacV1().RoleBindings(namespace)
	defer c.Servers[1].EtcdLink.Delay(lag)()
	playRounds(t, withRoundRobin(c, inEveryMode(t, c, cachedAsIs), c.Config(c.Servers[0].Address)), func(user string, client kubernetes.Interface) error {
		if _, err := bindings.Create(t.Context(), traffic.Binding(user), metav1.CreateOptions{}); err != nil {
			return err
		}
		defer func() { _ = bindings.Delete(t.Context(), user, metav1.DeleteOptions{}) }()
		for tries := 0; listAs(t, client, user, namespace, traffic.Granted[0]) != nil && tries < 1000; tries++ {
			time.Sleep(5 * time.Millisecond)
		}
		for _, resource := range traffic.Granted[1:] {
			if err := listAs(t, client, user, namespace, resource); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestARevocationStandsAndCostsLittle(t *testing.T) {
	c := shared(t)
	namespace := c.Namespace(t)
	bindings, balancers := c.Servers[0].Admin.RbacV1().RoleBindings(namespace), inEveryMode(t, c, cachedAsIs)
	list := func(config *rest.Config) func() error {
		client := clientFor(config)
		return func() error { return listAs(t, client, "leaver", namespace, "secrets") }
	}
	must(bindings.Create(t.Context(), traffic.Binding("leaver"), metav1.CreateOptions{}))(t)
	for _, s := range c.Servers {
		cluster.Eventually(t, s.Name+" allows it", list(c.Config(s.Address)))
	}
	// The last server will never hear of the revocation. A client that it has told nothing has no reason to ask it.
	c.Servers[2].EtcdLink.Cut()
	for name, lb := range balancers {
		if name == string(clientlb.AffinityNone) || name == string(clientlb.AffinityResource) {
			delete(balancers, name)
		} else {
			cluster.Must(t, list(lb.Config())())
		}
	}
	cluster.Must(t, bindings.Delete(t.Context(), "leaver", metav1.DeleteOptions{}))
	for name, lb := range balancers {
		try := list(lb.Config())
		cluster.Eventually(t, name+" is refused", func() error { return cluster.Expect(apierrors.IsForbidden(try()), "it is allowed") })
		before := requests(lb)
		for range rounds {
			if err := try(); !apierrors.IsForbidden(err) {
				t.Fatalf("%s: got %v after a refusal", name, err)
			}
		}
		if sent := requests(lb) - before; sent > rounds*105/100 {
			t.Errorf("%s: %d requests for %d refusals", name, sent, rounds)
		}
	}
	cluster.Must(t, list(c.Config(c.Servers[2].Address))())
}

func requests(lb *clientlb.Balancer) (sum int64) {
	for _, s := range lb.Status().Servers {
		sum += s.Requests
	}
	return sum
}

func TestCachedReadsIncludeOwnWrites(t *testing.T) {
	c := shared(t)
	ctx, namespace := t.Context(), c.Namespace(t)
	defer c.Servers[1].EtcdLink.Delay(lag)()
	var turn atomic.Int64
	playRounds(t, withRoundRobin(c, inEveryMode(t, c, nil), c.Config(c.Servers[0].Address)), func(name string, client kubernetes.Interface) error {
		configMaps := client.CoreV1().ConfigMaps(namespace)
		// expect reads the object alone, and now and then in a list, which may wait for the cache's next step.
		expect := func(want string, wrote error) error {
			got := "nothing"
			if turn.Add(1)%10 == 0 {
				list, err := configMaps.List(ctx, metav1.ListOptions{ResourceVersion: "0", FieldSelector: "metadata.name=" + name})
				if err != nil {
					return err
				} else if len(list.Items) > 0 {
					got = list.Items[0].Data["is"]
				}
			} else if cm, err := configMaps.Get(ctx, name, metav1.GetOptions{ResourceVersion: "0"}); err == nil {
				got = cm.Data["is"]
			} else if !apierrors.IsNotFound(err) {
				return err
			}
			return cluster.Expect(wrote == nil && got == want, "read %s, after writing %s (%v)", got, want, wrote)
		}
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"is": "created"}}
		if _, err := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).Create(ctx, object, metav1.CreateOptions{}); err != nil {
			return err
		}
		_, _ = configMaps.Get(ctx, name, metav1.GetOptions{ResourceVersion: "0"})
		_, err := configMaps.Patch(ctx, name, types.MergePatchType, []byte(`{"data":{"is":"patched"}}`), metav1.PatchOptions{})
		if err := expect("patched", err); err != nil || !strings.HasSuffix(name, "0") {
			return err
		}
		if err := expect("nothing", configMaps.Delete(ctx, name, metav1.DeleteOptions{})); err != nil {
			return err
		}
		_, err = configMaps.Create(ctx, object, metav1.CreateOptions{})
		return expect("created", err)
	})
}

func TestClientsLeaveAServerThatRejectsTheirToken(t *testing.T) {
	c := shared(t)
	ctx, namespace := t.Context(), c.Namespace(t)
	admin := c.Servers[1].Admin
	must(admin.CoreV1().ServiceAccounts(namespace).Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "app"}}, metav1.CreateOptions{}))(t)
	token := must(admin.CoreV1().ServiceAccounts(namespace).CreateToken(ctx, "app", &authenticationv1.TokenRequest{}, metav1.CreateOptions{}))(t).Status.Token
	_, key := testpki.NewCA("another").Write(cluster.Dir(t), "sa")
	c.Servers[0].RestartWith(t, "--service-account-key-file="+key, "--service-account-signing-key-file="+key)

	balancers := inEveryMode(t, c, func(config *rest.Config, _ *clientlb.Options) { config.BearerToken = token })
	plain := c.Config(c.Servers[0].Address)
	plain.BearerToken = token
	playRounds(t, withRoundRobin(c, balancers, plain), func(_ string, client kubernetes.Interface) error {
		if _, err := client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{}); err != nil {
			return err
		}
		_, err := client.Discovery().ServerVersion()
		return err
	})
	for name, lb := range balancers {
		if sent := lb.Status().Servers[0].Requests; sent > rounds/10 {
			t.Errorf("%s has not left it: %+v", name, lb.Status())
		}
	}
	contains(t, balancers[string(clientlb.AffinityClient)].Status().Servers[0].Reason, "rejects credentials")
}

// The last server is a minor version ahead, and serves an API that the others lack. A flag sees to that, since not every release adds one.
func TestServersOfDifferentVersions(t *testing.T) {
	const api = "autoscaling/v2"
	c := shared(t)
	scalers := "/apis/" + api + "/namespaces/" + c.Namespace(t) + "/horizontalpodautoscalers"
	ctx, newest := t.Context(), c.Servers[2]
	for _, s := range c.Servers[:2] {
		s.RestartAs(t, cluster.Program(t, programs.PreviousAPIServer), "--runtime-config="+api+"=false")
	}
	create := func(client kubernetes.Interface, name string) error {
		return client.Discovery().RESTClient().Post().AbsPath(scalers).SetHeader("Content-Type", "application/json").
			Body(fmt.Appendf(nil, `{"metadata":{"name":%q},"spec":{"maxReplicas":1,"scaleTargetRef":{"apiVersion":"apps/v1","kind":"Deployment","name":"d"}}}`, name)).Do(ctx).Error()
	}
	cluster.Must(t, create(newest.Admin, "there"))
	get := func(_ string, client kubernetes.Interface) error {
		return client.Discovery().RESTClient().Get().AbsPath(scalers, "there").MaxRetries(0).Do(ctx).Error()
	}
	contenders := func() map[string]kubernetes.Interface {
		return withRoundRobin(c, inEveryMode(t, c, nil), c.Config(newest.Address))
	}

	t.Run("reads and writes", func(t *testing.T) {
		playRounds(t, contenders(), func(name string, client kubernetes.Interface) error {
			return errors.Join(create(client, name), get(name, client))
		})
	})
	t.Run("what discovery lists stays listed, and answers", func(t *testing.T) {
		var listed sync.Map
		playRounds(t, contenders(), func(_ string, client kubernetes.Interface) error {
			body, err := client.Discovery().RESTClient().Get().AbsPath("/apis", api).DoRaw(ctx)
			groups, _ := client.Discovery().RESTClient().Get().AbsPath("/apis").DoRaw(ctx)
			has := strings.Contains(string(groups), `"`+api+`"`)
			if had, _ := listed.Swap(client, has); had == true && !has {
				return errors.New("the version is no longer listed")
			}
			return errors.Join(err, cluster.Expect(strings.Contains(string(body), "horizontalpodautoscalers"), "got %s", body), get("", client))
		})
	})
	t.Run("the only server that has it is slow", func(t *testing.T) {
		balancers := inEveryMode(t, c, func(_ *rest.Config, options *clientlb.Options) { options.ID = c.IDFor(0, false, newest) })
		var reading sync.WaitGroup
		read := func(times int) {
			for name, lb := range balancers {
				client := clientFor(lb.Config())
				for range 10 {
					reading.Go(func() {
						for range times {
							if err := get(name, client); err != nil {
								t.Errorf("%s: %v", name, err)
								return
							}
						}
					})
				}
			}
			reading.Wait()
		}
		read(1)
		defer cluster.SlowEtcd.Inject(t, newest)()
		read(rounds / 10)
	})
	t.Run("the promises hold between them", func(t *testing.T) {
		run := traffic.Start(t, c)
		groups := everyKind(t, c, c.XDS(t), run, traffic.Mixed)
		for _, s := range []*cluster.APIServer{c.Servers[0], newest} {
			heal := cluster.Hang.Inject(t, s)
			cluster.Sleep(t, time.Second)
			run.Await()
			heal()
		}
		run.Finish().Keeps(t, groups...)
	})
	t.Run("its loss is no NotFound", func(t *testing.T) {
		client := clientFor(on(t, c, nil, c.Servers[0]).Config())
		cluster.Must(t, get("", client))
		newest.Kill()
		if err := get("", client); !apierrors.IsServiceUnavailable(err) || !strings.Contains(err.Error(), newest.Address) {
			t.Errorf("got %v, want a 503 that names the server", err)
		}
	})
}
