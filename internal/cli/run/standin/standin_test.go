package standin

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/cli/run/lend"
)

const users = `
current-context: a
contexts:
- {name: a, context: {cluster: a, user: a}}
- {name: b, context: {cluster: b}}
clusters:
- name: a
  cluster: {server: "https://a:6443", certificate-authority: ca.crt, extensions: [{name: apilb, extension: {alternateServers: [c]}}]}
- {name: b, cluster: {server: "https://b"}}
users:
- {name: a, user: {token: secret, client-key-data: c2VjcmV0}}
`

type config = clientcmdapi.Config

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func edit(t *testing.T, path string, change func(*config)) string {
	t.Helper()
	c, err := clientcmd.LoadFromFile(path)
	must(t, err)
	change(c)
	must(t, clientcmd.WriteToFile(*c, path))
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func start(t *testing.T) (*File, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config")
	must(t, os.WriteFile(path, []byte(users), 0o600))
	original, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: path}).Load()
	must(t, err)
	g, err := lend.New(nil)
	must(t, err)
	t.Cleanup(g.Close)
	f, err := Write(t.Context(), *original, g)
	must(t, err)
	t.Cleanup(f.Remove)
	return f, path
}

func TestAChangeToTheStandInIsThatChangeToTheUsersFile(t *testing.T) {
	for name, change := range map[string]func(*config){
		"use a context":     func(c *config) { c.CurrentContext = "b" },
		"use none":          func(c *config) { c.CurrentContext = "" },
		"set a namespace":   func(c *config) { c.Contexts["a"].Namespace, c.Contexts["b"].Namespace = "x", "y" },
		"rename a context":  func(c *config) { c.Contexts["c"] = c.Contexts["b"]; delete(c.Contexts, "b") },
		"rename a cluster":  func(c *config) { c.Clusters["c"] = c.Clusters["a"]; delete(c.Clusters, "a") },
		"swap two clusters": func(c *config) { c.Clusters["a"], c.Clusters["b"] = c.Clusters["b"], c.Clusters["a"] },
		"copy a user":       func(c *config) { c.AuthInfos["c"] = c.AuthInfos["a"] },
		"delete a user":     func(c *config) { delete(c.AuthInfos, "a") },
		"add a cluster":     func(c *config) { c.Clusters["c"] = &clientcmdapi.Cluster{Server: "https://c"} },
		"move a cluster":    func(c *config) { c.Clusters["a"].Server = "https://c" },
		"log in again":      func(c *config) { c.AuthInfos["a"].Token = "new" },
		"embed a CA": func(c *config) {
			c.Clusters["a"].CertificateAuthority, c.Clusters["a"].CertificateAuthorityData = "", []byte("new")
		},
		"name a key file":  func(c *config) { c.AuthInfos["a"].ClientKey, c.AuthInfos["a"].ClientKeyData = "/key", nil },
		"add an extension": func(c *config) { c.Clusters["a"].Extensions["x"] = &runtime.Unknown{Raw: []byte(`{"y":1}`)} },
	} {
		t.Run(name, func(t *testing.T) {
			f, path := start(t)
			meanwhile := func(c *config) { c.Contexts["z"] = &clientcmdapi.Context{Cluster: "z"} }
			twin := filepath.Join(t.TempDir(), "twin")
			must(t, os.WriteFile(twin, []byte(edit(t, path, meanwhile)), 0o600))
			if text := edit(t, f.Path, change); strings.Contains(text, "secret") || strings.Contains(text, "c2VjcmV0") {
				t.Errorf("the stand-in holds a credential:\n%s", text)
			}
			must(t, f.Save(path))
			if got, want := edit(t, path, func(*config) {}), edit(t, twin, change); got != want {
				t.Errorf("got\n%s\nwant\n%s", got, want)
			}
		})
	}
}

func TestTheUsersFileIsNotTouchedWithoutCause(t *testing.T) {
	for name, do := range map[string]func(string) error{
		"nothing": func(string) error { return nil },
		"removed": os.Remove,
		"laid anew": func(path string) error {
			return os.WriteFile(path, []byte(edit(t, path, func(*config) {})+"# more\n"), 0o600)
		},
		"broken":  func(path string) error { return os.WriteFile(path, []byte("{"), 0o600) },
		"emptied": func(path string) error { return os.Truncate(path, 0) },
		"replaced": func(path string) error {
			return os.WriteFile(path, []byte("clusters: [{name: c, cluster: {server: c}}]"), 0o600)
		},
	} {
		f, path := start(t)
		must(t, do(f.Path))
		err := f.Save(path)
		if got, _ := os.ReadFile(path); string(got) != users || (err != nil) != slices.Contains([]string{"broken", "emptied", "replaced"}, name) {
			t.Errorf("%s: got %v and\n%s", name, err, got)
		}
	}
}

func TestAStandInThatIsCopiedOverTheUsersFileIsMended(t *testing.T) {
	f, path := start(t)
	original, err := clientcmd.LoadFromFile(path)
	must(t, err)
	if mended, err := f.Mend(path, *original); len(mended) > 0 || err != nil {
		t.Errorf("with nothing copied, got %v and %v", mended, err)
	}
	merge := func(c *config) { c.Clusters["c"] = &clientcmdapi.Cluster{Server: "https://c"} }
	want := edit(t, path, merge)
	must(t, os.WriteFile(path, f.written, 0o600))
	edit(t, path, merge)
	mended, err := f.Mend(path, *original)
	if got, _ := os.ReadFile(path); string(got) != want || !slices.Equal(mended, []string{path}) || err != nil {
		t.Errorf("got %v, %v and\n%s\nwant\n%s", mended, err, got, want)
	}
}
