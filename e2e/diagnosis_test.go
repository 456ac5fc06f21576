package e2e

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

// ordinaryUser returns the kubeconfig of a user who has been granted nothing.
func ordinaryUser(t *testing.T, c *cluster.Cluster) string {
	accounts := c.Servers[0].Admin.CoreV1().ServiceAccounts(c.Namespace(t))
	must(accounts.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "user"}}, metav1.CreateOptions{}))(t)
	return c.KubeconfigFor(t, c.Servers[0], must(accounts.CreateToken(t.Context(), "user", &authenticationv1.TokenRequest{}, metav1.CreateOptions{}))(t).Status.Token)
}

func TestOnlyARefusalIsBlamedOnPermissions(t *testing.T) {
	c := shared(t)
	const permission = "give the user that permission"
	for want, kubeconfig := range map[string]string{
		permission:                   ordinaryUser(t, c),
		"so renew them":              c.KubeconfigFor(t, c.Servers[0], "expired"),
		"no known apiserver answers": c.KubeconfigFor(t, &cluster.APIServer{Address: cluster.Address(cluster.IP(9))}, c.Token),
	} {
		x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--kubeconfig", kubeconfig)
		x.AwaitLog(t, "Cannot read EndpointSlice")
		x.AwaitLog(t, "Cannot read the policy")
		drain := cluster.APILB(t, "drain", c.Servers[1].Advertised, "--kubeconfig", kubeconfig)
		for _, said := range []string{x.Log(), drain.Stderr} {
			contains(t, said, want)
			if want != permission && regexp.MustCompile(`permission|(?i:allow) (get|list)|may get`).MatchString(said) {
				t.Errorf("it blames permissions:\n%s", said)
			}
		}
	}
}

func TestRunSaysWhyNothingAnswers(t *testing.T) {
	dead := cluster.Address(cluster.IP(9))
	result := cluster.APILB(t, "run", "--kubeconfig", shared(t).KubeconfigFor(t, &cluster.APIServer{Address: dead}, "token"), "--", kubectl(t), "get", "namespaces")
	contains(t, result.Stderr, dead+": connect: connection refused; no known apiserver answers")
	if strings.Count(result.Stderr, "apilb: ") != 1 {
		t.Errorf("it does not say so once:\n%s", result.Stderr)
	}
}

func TestAProxyFromTheEnvironmentIsNamed(t *testing.T) {
	c := shared(t)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
	defer proxy.Close()
	// Loopback never goes through a proxy, and the advertised addresses go nowhere else.
	env := []string{"env", "HTTPS_PROXY=" + strings.Replace(proxy.URL, "//", "//user:hunter2@", 1), "NO_PROXY=", "no_proxy="}
	named := "through the proxy " + proxy.Listener.Addr().String()

	listen := cluster.Address(cluster.IP(1))
	x := cluster.Spawn(t, "xds-server", append(env, cluster.Program(t, programs.XDSServer), "--kubeconfig", c.Kubeconfig(t), "--listen", listen, "--namespace", c.Namespace(t))...)
	x.AwaitLog(t, "not reached "+named)
	check := cluster.Command(t, append(env, cluster.Program(t, programs.APILB), "check", "--kubeconfig", c.Kubeconfig(t))...).Stdout
	for _, said := range []string{x.Log(), check} {
		contains(t, said, named, "NO_PROXY")
		if strings.Contains(said, "hunter2") || strings.Contains(said, "--address-map") {
			t.Errorf("it gives a password or a wrong remedy:\n%s", said)
		}
	}
}

func TestAnOrdinaryUserIsToldWhatToAskFor(t *testing.T) {
	c := shared(t)
	user, admin := ordinaryUser(t, c), "KUBECONFIG="+c.Kubeconfig(t)
	list := func() cluster.Result { return cluster.APILB(t, "kubeconfig", "--kubeconfig", user, "--dry-run") }
	grants := regexp.MustCompile(`(?m)^  kubectl (.*)$`).FindAllStringSubmatch(list().Stderr, -1)
	if len(grants) != 2 {
		t.Fatalf("got %+v", list())
	}
	for _, commands := range [][]string{{grants[0][1], grants[1][1]}, {"apply -k ../deploy/overlays/users"}} {
		for _, command := range commands {
			cluster.Command(t, append([]string{admin, kubectl(t)}, strings.Fields(command)...)...).OK(t)
		}
		cluster.Eventually(t, "the user may list the servers", func() error {
			result := list()
			return cluster.Expect(strings.Contains(result.Stdout, c.Servers[2].Advertised), "got %+v", result)
		})
		cluster.Command(t, admin, kubectl(t), "delete", "-k", "../deploy/overlays/users").OK(t)
		cluster.Eventually(t, "the user may not", func() error { return cluster.Expect(list().Code == 1, "it still may") })
	}
}
