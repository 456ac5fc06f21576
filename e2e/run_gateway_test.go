package e2e

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// readOnlyGateway passes reads on with the caller's token, and forbids all else.
func readOnlyGateway(t *testing.T, c *cluster.Cluster, signer *testpki.Pair, prefix string) *httptest.Server {
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: c.Servers[0].Address})
	proxy.Transport = must(rest.TransportFor(rest.AnonymousClientConfig(c.Config(c.Servers[0].Address))))(t)
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	gateway := &httptest.Server{
		Listener: must(net.Listen("tcp", cluster.Address(cluster.IP(8))))(t), TLS: signer.Config(signer.Issue("gateway", cluster.IP(8))),
		Config: &http.Server{ErrorLog: proxy.ErrorLog, Handler: http.StripPrefix(prefix, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method != http.MethodGet {
				http.Error(w, "this gateway is read-only", http.StatusForbidden)
				return
			}
			proxy.ServeHTTP(w, r)
		}))},
	}
	gateway.StartTLS()
	t.Cleanup(gateway.Close)
	return gateway
}

// alias returns what runs apilb as one user would, with one kubeconfig and one cache folder. Arguments with "=" before the first other are variables.
func alias(t *testing.T, config *clientcmdapi.Config) func(args ...string) cluster.Result {
	env := []string{"KUBECONFIG=" + cluster.File(t, "kubeconfig", must(clientcmd.Write(*config))(t)), "XDG_CACHE_HOME=" + cluster.Dir(t)}
	return func(args ...string) cluster.Result {
		at := slices.IndexFunc(args, func(arg string) bool { return !strings.Contains(arg, "=") })
		return cluster.Command(t, slices.Concat(env, args[:at], []string{cluster.Program(t, programs.APILB), args[at], cluster.AddressMap()}, args[at+1:])...)
	}
}

func TestRunDoesNotGoPastAGateway(t *testing.T) {
	c := shared(t)
	x, own := c.XDS(t), testpki.NewCA("gateway")
	for name, test := range map[string]struct {
		signer *testpki.Pair
		prefix string
	}{"a path prefix": {own, "/k8s/clusters/c-x"}, "a plain host": {own, ""}, "signed by the cluster": {c.CA, ""}} {
		t.Run(name, func(t *testing.T) {
			gateway, namespace := readOnlyGateway(t, c, test.signer, test.prefix), c.Namespace(t)
			config := must(clientcmd.LoadFromFile(c.Kubeconfig(t)))(t)
			config.Clusters["test"] = &clientcmdapi.Cluster{Server: gateway.URL + test.prefix, CertificateAuthorityData: slices.Concat(own.Cert, c.CA.Cert)}
			apilb := alias(t, config)
			create := func(name string) []string {
				return []string{"--", kubectl(t), "create", "configmap", name, "-n", namespace}
			}
			refused := func(name string, apilb func(...string) cluster.Result, args ...string) {
				t.Helper()
				result := apilb(append(args, create(name)...)...)
				if _, err := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).Get(t.Context(), name, metav1.GetOptions{}); !apierrors.IsNotFound(err) || result.Code == 0 {
					t.Errorf("%s: the write went past the gateway (%v): %+v", name, err, result)
				}
			}
			everyWay := func(when string, apilb func(...string) cluster.Result) {
				t.Helper()
				refused(when+"-remembered", apilb, "run")
				refused(when+"-environment", apilb, "APILB_XDS_BOOTSTRAP="+x.Bootstrap, "run")
			}
			apilb("run", "--", kubectl(t), "get", "namespace", "default").OK(t)
			everyWay("up", apilb)
			contains(t, apilb("check").Stdout, "[warn] the apiservers may be compared", "is a gateway")
			contains(t, apilb("kubeconfig").Stderr, "--past-gateway")

			gateway.Close()
			everyWay("down", apilb)
			everyWay("first-call", alias(t, config))
			cluster.NewLink(t, "127.0.0.1:18000", x.Address)
			refused("local", alias(t, config), "run")

			apilb(append([]string{"run", "--xds-server", x.Address}, create("asked")...)...).OK(t)
			refused("asked-before", apilb, "run")
		})
	}
}

func TestRunGoesPastALoadBalancerThatPassesTLSThrough(t *testing.T) {
	c := shared(t)
	config := must(clientcmd.LoadFromFile(c.Kubeconfig(t)))(t)
	address := cluster.Address(cluster.IP(8))
	config.Clusters["test"].Server, config.Clusters["test"].TLSServerName = "https://"+address, cluster.SharedName
	config.Clusters["out"], config.Contexts["out"] = config.Clusters["test"].DeepCopy(), &clientcmdapi.Context{Cluster: "out", AuthInfo: "tester"}
	config.Clusters["out"].Extensions["apilb"] = &runtime.Unknown{Raw: []byte(`{"disabled":true}`)}
	apilb, get := alias(t, config), []string{"run", "--", kubectl(t), "get", "namespace", "default"}
	t.Run("while it works", func(t *testing.T) {
		cluster.NewLink(t, address, c.Servers[0].Address)
		apilb(get...).OK(t)
		apilb(append(get, "--context=out")...).OK(t)
	})
	contains(t, apilb(get...).OK(t), "Active")
	if result := apilb(append(get, "--context=out")...); result.Code == 0 {
		t.Errorf("a disabled cluster was balanced: %+v", result)
	}
}

func TestAQuestionAboutOneServerGoesToThatServer(t *testing.T) {
	c := shared(t)
	x, config := c.XDS(t), must(clientcmd.LoadFromFile(c.Kubeconfig(t)))(t)
	for i, name := range []string{"m1", "m2", "m3"} {
		config.Clusters[name] = &clientcmdapi.Cluster{Server: "https://" + c.Servers[i].Address, CertificateAuthority: c.CAFile}
		config.Contexts[name] = &clientcmdapi.Context{Cluster: name, AuthInfo: "tester"}
	}
	apilb := alias(t, config)
	// The answer to /api has the server's own address.
	for i, name := range []string{"m1", "m2", "m3"} {
		contains(t, apilb("run", "--server", "https://"+c.Servers[i].Address, "--", kubectl(t), "get", "--raw", "/api").OK(t), c.Servers[i].Advertised)
		contains(t, apilb("run", "--", kubectl(t), "--context", name, "get", "--raw", "/readyz").OK(t), "ok")
	}

	dead := c.Servers[2]
	dead.Kill()
	for _, flags := range [][]string{{"run", "--"}, {"run", "--context=m3", "--xds-server", x.Address, "--"}} {
		ask := func(args ...string) cluster.Result {
			return apilb(slices.Concat(flags, []string{kubectl(t), "--context=m3"}, args)...)
		}
		contains(t, ask("get", "namespace", "default").OK(t), "Active")
		for _, question := range [][]string{{"get", "--raw", "/readyz"}, {"get", "--raw", "/metrics"}, {"version"}} {
			if result := ask(question...); result.Code == 0 || !strings.Contains(result.Stderr, "Only "+dead.Address+" can answer") {
				t.Errorf("%v %v was answered for a dead server: exit code %d, %s", flags, question, result.Code, result.Stderr)
			}
		}
	}
	for _, context := range []string{"--context=m1", "--context=m3"} {
		if result := apilb("run", context, "--server", "https://"+dead.Address, "--", kubectl(t), "get", "namespace", "default"); result.Code == 0 {
			t.Errorf("with %s, --server did not mean that server alone: %+v", context, result)
		}
	}
}

func TestRunSaysWhatIsWrongOnce(t *testing.T) {
	c := shared(t)
	config := must(clientcmd.LoadFromFile(c.KubeconfigFor(t, c.Servers[0], token(t, c, "default", "ordinary"))))(t)
	config.Clusters["broken"] = &clientcmdapi.Cluster{Server: "https://" + c.Servers[0].Address, CertificateAuthority: "/no/such/ca.crt"}
	config.Contexts["broken"] = &clientcmdapi.Context{Cluster: "broken", AuthInfo: "tester"}
	apilb := alias(t, config)

	result := apilb("run", "--", kubectl(t), "--context=broken", "get", "pods")
	if lines := strings.Split(strings.TrimSpace(result.Stderr), "\n"); len(lines) != 1 || !strings.Contains(lines[0], "/no/such/ca.crt") || result.Code != 1 {
		t.Errorf("a missing CA file gave %+v", result)
	}
	for _, want := range []int{1, 0} {
		if result := apilb("run", "--", kubectl(t), "auth", "whoami"); strings.Count(result.Stderr, "deploy/overlays/users") != want || result.Code != 0 {
			t.Errorf("want %d warnings, got %+v", want, result)
		}
	}
}
