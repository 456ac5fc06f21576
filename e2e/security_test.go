package e2e

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"net/http"
	"regexp"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/keyutil"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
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
	x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--tls-cert-file="+cert, "--tls-private-key-file="+key, "--client-ca-file="+caFile, "--token-audience=apilb", "-v=9")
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
		contains(t, get(ca.Issue("operator"), path), "200 OK")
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
