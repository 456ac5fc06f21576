package identity

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/testutil/testpki"
)

var ca = testpki.NewCA("test")

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func kubeconfig(user string) string {
	return "current-context: c\ncontexts: [{name: c, context: {user: u}}]\nusers:\n- {name: u, user: {" + user + "}}\n"
}

func embedded(p *testpki.Pair) string {
	return fmt.Sprintf("client-certificate-data: %s, client-key-data: %s", base64.StdEncoding.EncodeToString(p.Cert), base64.StdEncoding.EncodeToString(p.Key))
}

func holds(s *Set, chain ...*testpki.Pair) bool {
	var text []byte
	for _, p := range chain {
		text = append(text, p.Cert...)
	}
	certs, _ := cert.ParseCertsPEM(text)
	return s.Match(certs) != nil
}

func TestOnlyTheVerySameCertificateMatches(t *testing.T) {
	path, given, unused := filepath.Join(t.TempDir(), "a.conf"), ca.Issue("a"), ca.Issue("b")
	text := kubeconfig(embedded(given)) + "- {name: other, user: {" + embedded(unused) + "}}\n"
	write(t, path, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"))
	s := Follow([]string{path}, logr.Discard())
	if !holds(s, given) {
		t.Error("the one that was given does not match")
	}
	for name, chain := range map[string][]*testpki.Pair{
		"none": nil, "the same name": {ca.Issue("a")}, "another user's": {unused}, "one behind the caller's own": {ca.Issue("c"), given},
	} {
		if holds(s, chain...) {
			t.Errorf("%s matches", name)
		}
	}
}

// The kubelet starts with no file, and then links to a new one at each rotation.
func TestAKubeletIsFollowedFromItsBootstrap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		path, current := filepath.Join(dir, "kubelet.conf"), filepath.Join(dir, "current.pem")
		s := Follow([]string{path}, logr.Discard())
		write(t, path, kubeconfig("client-certificate: current.pem, client-key: current.pem"))
		var all []*testpki.Pair
		rotate := func() {
			p, name := ca.Issue("node"), fmt.Sprint(len(all), ".pem")
			write(t, filepath.Join(dir, name), string(slices.Concat(p.Cert, p.Key)))
			_ = os.Remove(current)
			if err := os.Symlink(name, current); err != nil || !holds(s, p) {
				t.Fatalf("certificate %d is not held (%v)", len(all), err)
			}
			all = append(all, p)
		}
		for range maxKept + 1 {
			rotate()
		}
		write(t, current, "half a file")
		if holds(s, all[0]) || !holds(s, all[1]) || !holds(s, all[maxKept]) {
			t.Errorf("it does not hold just the last %d", maxKept)
		}
		time.Sleep(2 * testpki.Lifetime)
		rotate()
		if holds(s, all[maxKept]) {
			t.Error("one that was replaced is held after it has expired")
		}
	})
}

func TestAProblemIsLoggedOnceAndWithoutCredentials(t *testing.T) {
	p := ca.Issue("a")
	for text, want := range map[string]string{
		kubeconfig("token: secret"):                                    "needs no --identity",
		kubeconfig("client-certificate: gone, client-key: gone"):       "no such file",
		kubeconfig(embedded(&testpki.Pair{Cert: p.Cert, Key: ca.Key})): "does not match",
		"users: secret":                "not a kubeconfig",
		"":                             "no current-context",
		strings.Repeat("#", maxFile+1): "larger than the limit",
	} {
		path := filepath.Join(t.TempDir(), "a.conf")
		write(t, path, text)
		var lines []string
		s := Follow([]string{path}, funcr.New(func(_, line string) { lines = append(lines, line) }, funcr.Options{}))
		if holds(s, p) || len(lines) != 1 || !strings.Contains(lines[0], want) || strings.Contains(lines[0], "secret") {
			t.Errorf("it logged %q, want %q", lines, want)
		}
	}
}
