package e2e

import (
	"cmp"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// holder is a user with a client certificate.
type holder struct {
	*testpki.Pair
	kubeconfig string
}

func newHolder(t *testing.T, c *cluster.Cluster, name string) holder {
	t.Helper()
	h := holder{c.CA.Issue(name), c.Kubeconfig(t)}
	h.save(t)
	return h
}

func (h holder) save(t *testing.T) {
	t.Helper()
	config := must(clientcmd.LoadFromFile(h.kubeconfig))(t)
	cert, key := h.Write(filepath.Dir(h.kubeconfig), "client")
	config.AuthInfos["tester"] = &clientcmdapi.AuthInfo{ClientCertificate: cert, ClientKey: key}
	cluster.Must(t, clientcmd.WriteToFile(*config, h.kubeconfig))
}

// sign makes the certificate the config's only credential.
func (h holder) sign(config *rest.Config) *rest.Config {
	config.BearerToken, config.CertData, config.KeyData = "", h.Cert, h.Key
	return config
}

type auditEvent struct {
	RequestURI, UserAgent  string
	User, ImpersonatedUser struct{ Username string }
}

// audited returns the flags that make an apiserver log each request as it comes, and a way to read that log.
func audited(t *testing.T) (flags []string, events func() []auditEvent) {
	path := filepath.Join(cluster.Dir(t), "audit")
	policy := cluster.File(t, "policy.yaml", []byte("apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata}]"))
	return []string{"--audit-policy-file=" + policy, "--audit-log-path=" + path}, func() (all []auditEvent) {
		for line := range strings.Lines(string(must(os.ReadFile(path))(t))) {
			if strings.HasSuffix(line, "\n") {
				all = append(all, auditEvent{})
				cluster.Must(t, json.Unmarshal([]byte(line), &all[len(all)-1]))
			}
		}
		return all
	}
}

// rights says who the apiserver takes a caller for, and whether it may list Secrets.
func rights(t *testing.T, config *rest.Config) string {
	client := clientFor(config)
	outcome := func(err error) string {
		if err != nil && apierrors.ReasonForError(err) == metav1.StatusReasonUnknown {
			return "no answer"
		} else if err != nil {
			return string(apierrors.ReasonForError(err))
		}
		return "allowed"
	}
	review, reviewErr := client.AuthenticationV1().SelfSubjectReviews().Create(t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	_, listErr := client.CoreV1().Secrets("").List(t.Context(), metav1.ListOptions{})
	if reviewErr != nil {
		return outcome(reviewErr) + ", " + outcome(listErr)
	}
	return review.Status.UserInfo.Username + ", " + outcome(listErr)
}

func TestACallerOfTheReadingProxyHasOnlyTheRightsThatItBrought(t *testing.T) {
	frontProxyCA := testpki.NewCA("front-proxy")
	flags, events := audited(t)
	c := cluster.Start(t, 1, append(flags, "--requestheader-client-ca-file="+cluster.File(t, "front-proxy.crt", frontProxyCA.Cert),
		"--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group")...)
	// The tester is a cluster-admin, and the guest has no roles.
	tester, guest := newHolder(t, c, "tester"), newHolder(t, c, "guest")
	proxy := readingOn(t, c, nil, "--identity", tester.kubeconfig, "--identity", guest.kubeconfig)

	type change func(*rest.Config) *rest.Config
	nothing := func(config *rest.Config) *rest.Config { config.BearerToken = ""; return config }
	token := func(config *rest.Config) *rest.Config { return config }
	withHeaders := func(credentials change, pairs ...string) change {
		return func(config *rest.Config) *rest.Config {
			config.Wrap(func(next http.RoundTripper) http.RoundTripper {
				return roundTripFunc(func(req *http.Request) (*http.Response, error) {
					req = req.Clone(req.Context())
					for pair := range slices.Chunk(pairs, 2) {
						req.Header.Set(pair[0], pair[1])
					}
					return next.RoundTrip(req)
				})
			})
			return credentials(config)
		}
	}
	forged := []string{"X-Remote-User", "root", "X-Remote-Group", "system:masters"}
	keyless := func(config *rest.Config) *rest.Config {
		secure := must(rest.TLSConfigFor(config))(t)
		secure.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return &tls.Certificate{Certificate: c.CA.Config(tester.Pair).Certificates[0].Certificate, PrivateKey: c.CA.Config(guest.Pair).Certificates[0].PrivateKey}, nil
		}
		return &rest.Config{Host: config.Host, Transport: &http.Transport{TLSClientConfig: secure}}
	}
	const refused, forbidden = "Unauthorized, Unauthorized", "Forbidden, Forbidden"
	for _, test := range []struct {
		name            string
		change          change
		direct, through string
	}{
		// These two come first, so that the proxy has connections with an admin's rights.
		{"a held certificate", tester.sign, "tester, allowed", ""},
		{"a token", token, "tester, allowed", ""},
		{"another held certificate", guest.sign, "guest, Forbidden", ""},
		{"no credentials", nothing, forbidden, ""},
		{"a wrong token", withHeaders(nothing, "Authorization", "Bearer guess"), refused, ""},
		{"a held name from another CA", holder{Pair: testpki.NewCA("kubernetes").Issue("tester")}.sign, refused, ""},
		{"a good certificate that is not held", holder{Pair: c.CA.Issue("tester")}.sign, "tester, allowed", refused},
		{"a held certificate without its key", keyless, "no answer, no answer", ""},
		{"identity headers alone", withHeaders(nothing, forged...), forbidden, ""},
		{"identity headers and a held certificate", withHeaders(guest.sign, forged...), "guest, Forbidden", ""},
		{"identity headers from a real front proxy", withHeaders(holder{Pair: frontProxyCA.Issue("front")}.sign, forged...), "root, allowed", refused},
		{"impersonation with no credentials", withHeaders(nothing, "Impersonate-User", "tester"), forbidden, ""},
		{"impersonation without the right", withHeaders(guest.sign, "Impersonate-User", "tester"), forbidden, ""},
		{"impersonation", withHeaders(token, "Impersonate-User", "someone"), "someone, Forbidden", ""},
	} {
		if got := rights(t, test.change(c.Config(c.Servers[0].Address))); got != test.direct {
			t.Errorf("%s, directly: got %q, want %q", test.name, got, test.direct)
		}
		for _, protocol := range []string{"h2", "http/1.1"} {
			config := proxy.Config()
			config.NextProtos, config.UserAgent = []string{protocol}, test.name
			if got, want := rights(t, test.change(config)), cmp.Or(test.through, test.direct); got != want {
				t.Errorf("%s, through the proxy over %s: got %q, want %q", test.name, protocol, got, want)
			}
		}
	}

	for agent, want := range map[string]string{
		"a held certificate": "tester as ", "another held certificate": "guest as ", "a token": "tester as ",
		"identity headers alone": "system:anonymous as ", "impersonation": "tester as someone",
	} {
		cluster.Eventually(t, "the audit log has "+agent, func() error {
			var users []string
			for _, e := range events() {
				if e.UserAgent == agent {
					users = append(users, e.User.Username+" as "+e.ImpersonatedUser.Username)
				}
			}
			who, _, _ := strings.Cut(want, " ")
			other := slices.ContainsFunc(users, func(user string) bool { return !strings.HasPrefix(user, who+" ") })
			return cluster.Expect(slices.Contains(users, want) && !other, "it has %q, want %q", users, want)
		})
	}

	stranger := cluster.Command(t, kubectl(t), "--kubeconfig", proxy.Kubeconfig(t, newHolder(t, c, "stranger").kubeconfig), "get", "--raw", "/api")
	contains(t, stranger.Stderr, "CN=stranger", "--identity")
	renewed := holder{c.CA.Issue("guest"), guest.kubeconfig}
	renewed.save(t)
	contains(t, fmt.Sprint(rights(t, renewed.sign(proxy.Config())), "; ", rights(t, guest.sign(proxy.Config()))), "guest, Forbidden; guest, Forbidden")
	if log := proxy.Log(); strings.Contains(log, c.Token) || strings.Contains(log, "PRIVATE") {
		t.Errorf("the proxy logged a credential:\n%s", log)
	}
	contains(t, cluster.APILB(t, "kubeconfig", "--kubeconfig", guest.kubeconfig, "--sidecar", proxy.Address, "--sidecar-ca", c.CAFile).Stderr, "is not the CA that apilb proxy makes")
}
