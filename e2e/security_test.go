package e2e

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/transport"
	"k8s.io/client-go/util/keyutil"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// token returns a token for a ServiceAccount, which it makes if need be.
func token(t *testing.T, c *cluster.Cluster, namespace, name string, audiences ...string) string {
	t.Helper()
	accounts := c.Servers[0].Admin.CoreV1().ServiceAccounts(namespace)
	_, _ = accounts.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: audiences}}
	return must(accounts.CreateToken(t.Context(), name, request, metav1.CreateOptions{}))(t).Status.Token
}

// resign gives a token another expiry, under the cluster's own key. An apiserver issues none that lives under ten minutes.
func resign(t *testing.T, c *cluster.Cluster, token, expiry string) string {
	t.Helper()
	codec, parts := base64.RawURLEncoding, strings.Split(token, ".")
	claims := regexp.MustCompile(`"exp":\d+`).ReplaceAll(must(codec.DecodeString(parts[1]))(t), []byte(`"exp":`+expiry))
	signed := parts[0] + "." + codec.EncodeToString(claims)
	sum := sha256.Sum256([]byte(signed))
	r, s, err := ecdsa.Sign(rand.Reader, must(keyutil.PrivateKeyFromFile(c.SigningKeyFile))(t).(*ecdsa.PrivateKey), sum[:])
	cluster.Must(t, err)
	return signed + "." + codec.EncodeToString(append(r.FillBytes(make([]byte, 32)), s.FillBytes(make([]byte, 32))...))
}

func TestOnlyClientsWithCredentialsGetAnything(t *testing.T) {
	c := shared(t)
	dir, ca, stranger := cluster.Dir(t), testpki.NewCA("xds"), testpki.NewCA("stranger")
	caFile, _ := ca.Write(dir, "ca")
	cert, key := ca.Issue("first", "xds").Write(dir, "server")
	x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--tls-cert-file="+cert, "--tls-private-key-file="+key, "--client-ca-file="+caFile, "--token-audience=apilb", "-v=9",
		"--always-allow-groups=apilb:certificate:operators")
	secure := []string{"--xds-server", x.Address, "--xds-ca-file", caFile, "--xds-server-name", "xds"}
	withCert := func(name string, from *testpki.Pair) []string {
		cert, key := from.Issue(name).Write(dir, name)
		return append(secure[:6:6], "--xds-cert-file", cert, "--xds-key-file", key)
	}
	withToken := func(token string) []string {
		return append(secure[:6:6], "--xds-token-file", cluster.File(t, "token", []byte(token+"\n")))
	}
	good := token(t, c, x.Namespace, "client", "apilb")
	strangerFile, _ := stranger.Write(dir, "stranger")
	x.Await(t, "serves", func() error {
		return cluster.Expect(strings.Contains(cluster.APILB(t, append([]string{"status"}, withCert("good", ca)...)...).Stdout, "healthy"), "not yet")
	})
	for name, test := range map[string]struct {
		flags   []string
		refusal string
	}{
		"certificate":               {flags: withCert("good", ca)},
		"token":                     {flags: withToken(good)},
		"token signed again":        {flags: withToken(resign(t, c, good, "9999999999"))},
		"no credentials":            {secure, "no credentials"},
		"plaintext":                 {secure[:2], "xds-server"},
		"certificate of another CA": {withCert("bad", stranger), "xds-server"},
		"server of another CA":      {append(withToken(good), "--xds-ca-file", strangerFile), "unknown authority"},
		"expired token":             {withToken(resign(t, c, good, "1000000000")), "expired"},
		"token for the apiserver":   {withToken(token(t, c, x.Namespace, "client")), "another audience"},
	} {
		t.Run(name, func(t *testing.T) {
			file := cluster.File(t, "bootstrap.json", []byte(cluster.APILB(t, append([]string{"bootstrap", "client"}, test.flags...)...).OK(t)))
			lb := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: file})
			cluster.Eventually(t, "it has an answer", func() error {
				s := lb.Status().ControlPlane
				return cluster.Expect(s.Connected || s.Err != nil && test.refusal != "", "%+v", s)
			})
			result := cluster.APILB(t, "status", "--xds-bootstrap", file)
			if admitted := test.refusal == ""; admitted != (len(lb.Status().Servers) == 3) || admitted != (result.Stdout != "") {
				t.Errorf("got %+v and %+v", lb.Status(), result)
			}
			contains(t, result.Stderr, test.refusal)
		})
	}
	awaitServedBy(t, c, cluster.Envoy(t, append(withCert("envoy", ca), "--id", c.IDFor(0, true, c.Servers[1]))...), c.Servers[1])

	browser := func(own *testpki.Pair) *tls.Config {
		config := ca.Config(own)
		config.ServerName = "xds"
		return config
	}
	get := func(own *testpki.Pair, path string) string {
		return must(fetch(&http.Client{Transport: &http.Transport{TLSClientConfig: browser(own), ForceAttemptHTTP2: true, DisableKeepAlives: true}}, "https://"+x.Address+path))(t)
	}
	for _, path := range []string{"/", "/status.json", "/history.json", "/metrics"} {
		contains(t, get(nil, path), "401 Unauthorized")
		contains(t, get(ca.IssueUser("operator", "operators"), path), "200 OK")
	}
	contains(t, get(nil, "/readyz"), "200 OK")

	ca.Issue("second", "xds").Write(dir, "server")
	x.Await(t, "reloads its certificate", func() error {
		conn := must((&tls.Dialer{Config: browser(nil)}).DialContext(t.Context(), "tcp", x.Address))(t)
		defer conn.Close()
		return cluster.Expect(conn.(*tls.Conn).ConnectionState().PeerCertificates[0].Subject.CommonName == "second", "not yet")
	})
	if log := x.Log(); strings.Contains(log, good) || strings.Contains(log, c.Token) {
		t.Error("a token is in the log")
	}
}

func TestOnlyThoseWhomRBACAllowsSeeTheClients(t *testing.T) {
	c := shared(t)
	dir, namespace, kubeconfig, other := cluster.Dir(t), c.Namespace(t), c.Kubeconfig(t), testpki.NewCA("other")
	// These are the base's roles, under names that no other test uses.
	roles := strings.NewReplacer("namespace: apilb-system", "namespace: "+namespace, "name: apilb-", "name: "+namespace+"-").Replace(string(read(t, "deploy/base/rbac.yaml")))
	apply := func(text string) {
		cluster.Command(t, kubectl(t), "--kubeconfig", kubeconfig, "apply", "-f", cluster.File(t, "rbac.yaml", []byte(text))).OK(t)
	}
	// The releases' manifests did not let xds-server ask.
	apply(regexp.MustCompile(`.*subjectaccessreviews.*\n`).ReplaceAllString(roles, ""))
	cert, key := c.CA.Issue("xds-server", cluster.IP(1)).Write(dir, "server")
	open := cluster.Address(cluster.IP(1))
	x := c.LaunchXDS(t, cluster.IP(1), namespace, "--kubeconfig="+c.KubeconfigFor(t, c.Servers[0], token(t, c, namespace, "xds-server")),
		"--tls-cert-file="+cert, "--tls-private-key-file="+key, "--token-audience=apilb", "--metrics-bind-address="+open,
		"--client-ca-file="+cluster.File(t, "cas.crt", slices.Concat(c.CA.Cert, other.Cert)))

	type caller struct {
		bootstrap, token string
		own              *testpki.Pair
	}
	newCaller := func(token string, own *testpki.Pair) caller {
		args := []string{"bootstrap", "client", "--xds-server", x.Address, "--xds-ca-file", c.CAFile}
		if own != nil {
			cert, key := own.Write(cluster.Dir(t), "own")
			args = append(args, "--xds-cert-file", cert, "--xds-key-file", key)
		} else {
			args = append(args, "--xds-token-file", cluster.File(t, "token", []byte(token)))
		}
		return caller{cluster.File(t, "bootstrap.json", []byte(cluster.APILB(t, args...).OK(t))), token, own}
	}
	as := func(who caller, args ...string) cluster.Result {
		return cluster.APILB(t, append(args, "--xds-bootstrap", who.bootstrap, "--kubeconfig", kubeconfig)...)
	}
	get := func(who caller, path string) string {
		var next http.RoundTripper = &http.Transport{TLSClientConfig: c.CA.Config(who.own), DisableKeepAlives: true}
		return must(fetch(&http.Client{Transport: transport.NewBearerAuthRoundTripper(who.token, next)}, "https://"+x.Address+path))(t)
	}
	const client, reason = "private-client", "private-reason"
	sees := func(who caller) {
		t.Helper()
		awaitPrints(t, client, "status", "--xds-bootstrap", who.bootstrap)
		contains(t, as(who, "history").OK(t), "started")
		contains(t, get(who, "/status.json"), client)
	}
	// A caller that may not see still gets the servers and a true count, and is told why it gets no more.
	blind := func(who caller, why string) {
		t.Helper()
		table, history := as(who, "status"), as(who, "history")
		contains(t, table.Stdout, c.Servers[2].Advertised, "Clients: 1,")
		contains(t, table.Stderr, why)
		contains(t, history.Stderr, why)
		for path, text := range map[string]string{
			"status": as(who, "status", "-o", "json").OK(t), "/status.json": get(who, "/status.json"), "/history.json": get(who, "/history.json"), "/metrics": get(who, "/metrics"),
		} {
			if strings.Contains(text, "private-") || strings.HasPrefix(text, "200") {
				t.Errorf("%s gave %.200s", path, text)
			}
		}
	}
	pod, operator := newCaller(token(t, c, namespace, "default", "apilb"), nil), newCaller(token(t, c, namespace, namespace+"-status", "apilb"), nil)
	x.Bootstrap = pod.bootstrap
	x.AwaitHealthy(t, c.Servers...)
	lb := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: pod.bootstrap, ID: client})
	x.AwaitStatus(t, "serves its client", func(s *status) bool {
		return s.GetClientCount() == 1 && s.GetStaleClientCount() == 0 && len(lb.Status().Servers) == 3
	})
	blind(operator, "may not create SubjectAccessReviews")

	apply(roles)
	sees(operator)
	contains(t, as(pod, "drain", c.Servers[2].Advertised, "-n", namespace, "--wait", "--reason", reason).OK(t), "drained")
	contains(t, as(operator, "status").OK(t), reason)
	contains(t, as(pod, "check", "-n", namespace, cluster.AddressMap()).OK(t), "[pass] xds-server answers", "[pass] clients accept")
	cluster.Eventually(t, "the pod is told how to get the right", func() error {
		text := as(pod, "status").Stderr
		return cluster.Expect(strings.Contains(text, "--clusterrole=apilb-status"), "it is told %q", text)
	})
	blind(pod, "system:serviceaccount:"+namespace+":default")
	for _, commit := range programs.Releases {
		old := released(t, commit)
		contains(t, old.run(t, "status", "--xds-bootstrap", operator.bootstrap), client)
		contains(t, old.run(t, "status", "--xds-bootstrap", pod.bootstrap), c.Servers[2].Advertised, "Clients: 1, of which 0 shown")
		contains(t, old.run(t, "check", "--xds-bootstrap", pod.bootstrap, "--kubeconfig", kubeconfig, "-n", namespace), "[pass] xds-server answers")
		if !old.first {
			contains(t, cluster.Command(t, old.apilb, "status", "--xds-bootstrap", pod.bootstrap).Stderr, "--clusterrole=apilb-status")
			contains(t, cluster.Command(t, old.apilb, "history", "--xds-bootstrap", pod.bootstrap).Stderr, "--clusterrole=apilb-status")
		}
	}
	blind(newCaller("", c.CA.IssueUser("system:node:n", "system:nodes")), "system:node:n")
	// The user tester is an administrator, but only the cluster's CA can say who that is.
	blind(newCaller("", other.IssueUser("tester", "system:masters")), "apilb:certificate:tester")
	administrator := newCaller("", c.CA.IssueUser("tester"))
	sees(administrator)
	contains(t, get(administrator, "/metrics"), "apilb_xds_clients 1")
	if text := must(fetch(http.DefaultClient, "http://"+open+"/metrics"))(t); !strings.Contains(text, "apilb_xds_clients 1") || strings.Contains(text, "private-") {
		t.Errorf("the port for Prometheus gave %s", text)
	}

	// Without etcd, the apiservers still know the roles, so even a new caller gets its due.
	for _, s := range c.Servers {
		defer s.EtcdLink.Cut()()
	}
	x.AwaitHealthy(t)
	sees(newCaller("", c.CA.IssueUser("tester", "another-group")))

	for _, s := range c.Servers {
		defer s.Hang()()
	}
	sees(operator)
	sees(administrator)
	sees(newCaller("", c.CA.IssueUser("rescuer", "system:masters")))
	blind(newCaller("", c.CA.IssueUser("system:node:new", "system:nodes")), "cannot be asked")
}
