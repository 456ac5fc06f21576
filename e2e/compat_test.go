package e2e

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/armon/go-socks5"
	"github.com/go-logr/logr"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	ctrlconfig "sigs.k8s.io/controller-runtime/pkg/config"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/testutil/testxds"
)

func whoAmI(ctx context.Context, client kubernetes.Interface) (string, error) {
	review, err := client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	return review.Status.UserInfo.Username, err
}

// advertisedOnly returns a balancer whose own server is dead, so all goes to an advertised one.
func advertisedOnly(t *testing.T, c *cluster.Cluster, hostPort string, change func(*rest.Config)) *rest.Config {
	t.Helper()
	config := c.Config(cluster.IP(9) + ":6443")
	change(config)
	lb := cluster.Balance(t, config, clientlb.Options{Bootstrap: testxds.Start(t, testxds.Member(hostPort)).Bootstrap})
	cluster.Eventually(t, "it has the endpoints", func() error { return cluster.Expect(lb.Status().ControlPlane.Connected, "%+v", lb.Status()) })
	return lb.Config()
}

func TestClientGoFeaturesStillWork(t *testing.T) {
	c := shared(t)
	k, target := webPod(t, c), c.Servers[1].Address
	alice := c.CA.Issue("alice")
	var proxied atomic.Int64
	through := func(proxy string) func(*rest.Config) {
		return func(config *rest.Config) { config.Proxy = http.ProxyURL(must(url.Parse(proxy))(t)) }
	}
	credential := `{"apiVersion":"client.authentication.k8s.io/v1","kind":"ExecCredential","status":{"token":"` + c.Token + `"}}`
	for name, test := range map[string]struct {
		change        func(*rest.Config)
		address, user string
		proxied       bool
	}{
		"impersonation": {change: func(config *rest.Config) { config.Impersonate.UserName = "bob" }, user: "bob"},
		"client certificate": {user: "alice", change: func(config *rest.Config) {
			config.BearerToken, config.CertData, config.KeyData = "", alice.Cert, alice.Key
		}},
		"as in a pod, with a token file and a CA file": {change: func(config *rest.Config) {
			config.BearerToken, config.BearerTokenFile = "", cluster.File(t, "token", []byte(c.Token))
			config.CAData, config.CAFile, config.Dial = nil, c.CAFile, nil
		}},
		"exec plugin": {change: func(config *rest.Config) {
			config.BearerToken, config.ExecProvider = "", &clientcmdapi.ExecConfig{
				APIVersion: "client.authentication.k8s.io/v1", Command: "echo", Args: []string{credential}, InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
			}
		}},
		"HTTP/1.1":        {change: func(config *rest.Config) { config.NextProtos = []string{"http/1.1"} }},
		"tls-server-name": {change: func(config *rest.Config) { config.ServerName = "kubernetes.default" }},
		"IPv6":            {change: func(*rest.Config) {}, address: cluster.NewLink(t, "[::1]:0", target).Address},
		"HTTP proxy":      {change: through(httpProxy(t, &proxied)), proxied: true},
		"SOCKS proxy":     {change: through(socksProxy(t, &proxied)), proxied: true},
	} {
		t.Run(name, func(t *testing.T) {
			before := proxied.Load()
			config := advertisedOnly(t, c, cmp.Or(test.address, target), test.change)
			client := clientFor(config)
			if got, want := must(whoAmI(t.Context(), client))(t), cmp.Or(test.user, "tester"); got != want {
				t.Errorf("authenticated as %q, want %q", got, want)
			}
			must(client.Discovery().ServerPreferredResources())(t)
			if _, err := client.CoreV1().Namespaces().Get(t.Context(), "none", metav1.GetOptions{}); test.user == "" && !apierrors.IsNotFound(err) || test.user != "" && !apierrors.IsForbidden(err) {
				t.Errorf("the server's error came back as %v", err)
			}
			if test.user == "" {
				for _, protocol := range protocols {
					contains(t, execute(t, config, k, protocol, "exec"), "hello")
				}
			}
			if used := proxied.Load() - before; test.proxied && used < 3 {
				t.Errorf("%d connections went through the proxy, want the client's and both upgrades", used)
			}
		})
	}
}

func httpProxy(t *testing.T, count *atomic.Int64) string {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		count.Add(1)
		far, err := net.Dial("tcp", r.Host)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		near, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near); far.Close() }()
		go func() { _, _ = io.Copy(near, far); near.Close() }()
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func socksProxy(t *testing.T, count *atomic.Int64) string {
	t.Helper()
	server := must(socks5.New(&socks5.Config{Logger: quietLog, Dial: func(_ context.Context, network, address string) (net.Conn, error) {
		count.Add(1)
		return net.Dial(network, address)
	}}))(t)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { listener.Close() })
	go func() { _ = server.Serve(listener) }()
	return "socks5://" + listener.Addr().String()
}

func TestServerURLWithAPathPrefix(t *testing.T) {
	c := shared(t)
	upstream := httputil.NewSingleHostReverseProxy(must(url.Parse("https://" + c.Servers[0].Address))(t))
	upstream.Transport = &http.Transport{TLSClientConfig: c.CA.Config(nil)}
	gateway := httptest.NewUnstartedServer(http.StripPrefix("/k8s/prod", upstream))
	gateway.TLS = c.CA.Config(c.CA.Issue("gateway", "127.0.0.1"))
	gateway.StartTLS()
	config := c.Config(c.Servers[0].Address)
	config.Host = gateway.URL + "/k8s/prod/"
	lb := cluster.Balance(t, config, clientlb.Options{Servers: []string{config.Host}})
	must(whoAmI(t.Context(), clientFor(lb.Config())))(t)

	gateway.Close()
	lb = cluster.Balance(t, config, clientlb.Options{Servers: []string{config.Host, c.URLs()[1]}})
	must(whoAmI(t.Context(), clientFor(lb.Config())))(t)
}

func TestClientCertificateRotation(t *testing.T) {
	c := shared(t)
	old := transport.CertCallbackRefreshDuration
	transport.CertCallbackRefreshDuration = 100 * time.Millisecond
	defer func() { transport.CertCallbackRefreshDuration = old }()
	dir := cluster.Dir(t)
	client := clientFor(advertisedOnly(t, c, c.Servers[1].Address, func(config *rest.Config) {
		config.BearerToken = ""
		config.CertFile, config.KeyFile = c.CA.Issue("alice").Write(dir, "client")
	}))
	contains(t, must(whoAmI(t.Context(), client))(t), "alice")
	c.CA.Issue("bob").Write(dir, "client")
	cluster.Eventually(t, "the new certificate is used", func() error {
		user, err := whoAmI(t.Context(), client)
		return cluster.Expect(user == "bob", "the user is %q (%v)", user, err)
	})
}

func TestControllerRuntimeManagerKeepsLeading(t *testing.T) {
	c := shared(t)
	ctrl.SetLogger(logr.Discard())
	namespace := c.Namespace(t)
	manager := must(ctrl.NewManager(on(t, c, c.XDS(t), c.Servers[0]).Config(), ctrl.Options{
		LeaderElection: true, LeaderElectionID: "test", LeaderElectionNamespace: namespace,
		Metrics:    metricsserver.Options{BindAddress: "0"},
		Controller: ctrlconfig.Controller{SkipNameValidation: new(true)},
		Cache:      cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}},
	}))(t)
	var reconciled sync.Map
	cluster.Must(t, ctrl.NewControllerManagedBy(manager).For(&corev1.Secret{}).Complete(reconcile.Func(func(_ context.Context, r ctrl.Request) (ctrl.Result, error) {
		reconciled.Store(r.Name, true)
		return ctrl.Result{}, nil
	})))
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- manager.Start(ctx) }()
	healthy := c.Servers[2].Admin
	reconciles := func(name string) {
		must(healthy.CoreV1().Secrets(namespace).Create(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(t)
		cluster.Eventually(t, "it reconciles "+name, func() error { _, done := reconciled.Load(name); return cluster.Expect(done, "not yet") })
	}
	reconciles("before")
	defer cluster.Hang.Inject(t, c.Servers[0])()
	reconciles("during")
	awaitRenewal(t, c, namespace, "test")
	stop()
	cluster.Must(t, <-ended)
}

// awaitRenewal waits for the present holder of a Lease to renew it.
func awaitRenewal(t *testing.T, c *cluster.Cluster, namespace, name string) {
	t.Helper()
	since := time.Now()
	cluster.Eventually(t, name+" renews its lease", func() error {
		lease, err := c.Servers[2].Admin.CoordinationV1().Leases(namespace).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return cluster.Expect(lease.Spec.RenewTime.After(since), "last at %v", lease.Spec.RenewTime)
	})
}
