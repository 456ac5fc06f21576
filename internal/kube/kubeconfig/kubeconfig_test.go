package kubeconfig

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/files/textfile"
)

const plain = `# Do not lose me.
apiVersion: v1
kind: Config
current-context: prod

clusters:
    -   name: prod   # nor me
        cluster:
            server: 'https://a:6443'
    -   name: other
        cluster: {server: "https://z:6443"}
contexts:
- {name: prod, context: {cluster: prod}}
- {name: other, context: {cluster: other}}
`

func write(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "config")
	if err := os.WriteFile(path, []byte(text), 0o640); err != nil {
		t.Fatal(err)
	}
	return path
}

func resolve(overrides clientcmd.ConfigOverrides, paths ...string) (Resolved, error) {
	return Resolve(clientcmd.NewNonInteractiveDeferredLoadingClientConfig(&clientcmd.ClientConfigLoadingRules{Precedence: paths}, &overrides))
}

func withExtensions(extensions string) string {
	return strings.Replace(plain, "            server:", strings.ReplaceAll("\n"+extensions, "\n", "\n            ")[1:]+"\n            server:", 1)
}

func TestSetAlternatesDamagesNothing(t *testing.T) {
	asJSON, _ := yaml.YAMLToJSON([]byte(plain))
	for name, test := range map[string]struct{ text, cluster, keeps string }{
		"plain":             {plain, "prod", strings.Split(plain, "            server")[0]},
		"CRLF and BOM":      {"\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n"), "prod", "# Do not lose me.\n"},
		"another extension": {withExtensions("extensions:\n  - name: theirs\n    extension: {a: 1}"), "prod", "name: theirs\n                extension: {a: 1}"},
		"ours already":      {withExtensions("extensions:\n- extension:\n    alternateServers:\n    - old\n    xdsBootstrap: b.json\n  name: apilb"), "prod", `"xdsBootstrap":"b.json"`},
		"flow style":        {plain, "other", "# nor me"},
		"JSON":              {string(asJSON), "prod", `"kind": "Config"`},
	} {
		path := write(t, test.text)
		link := path + "-link"
		if err := os.Symlink(path, link); err != nil {
			t.Fatal(err)
		}
		for _, want := range [][]string{{"https://b:1", "https://[fd00::1]:1"}, {"https://c:1"}} {
			editErr := textfile.Edit(link, func(text []byte) ([]byte, error) { return SetAlternates(text, test.cluster, want) })
			got, err := resolve(clientcmd.ConfigOverrides{CurrentContext: test.cluster}, path)
			text, _ := os.ReadFile(path)
			info, _ := os.Stat(path)
			if editErr != nil || err != nil || !slices.Equal(got.AlternateServers, want) || !strings.Contains(string(text), test.keeps) || info.Mode() != 0o640 {
				t.Errorf("%s: got %v (%v, %v), mode %v, in\n%s", name, got.AlternateServers, editErr, err, info.Mode(), text)
			}
		}
	}
}

func TestResolve(t *testing.T) {
	first := write(t, "current-context: prod")
	second := write(t, withExtensions("extensions: [{name: APILB, extension: {AlternateServers: [b], xdsBootstrap: xds.json}}]"))
	got, err := resolve(clientcmd.ConfigOverrides{}, first, second)
	if err != nil || !slices.Equal(got.Servers(), []string{"https://a:6443", "b"}) || got.XDSBootstrap != filepath.Join(filepath.Dir(second), "xds.json") {
		t.Errorf("got %+v, %v", got, err)
	}
	got, err = resolve(clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: "https://b"}}, second)
	if err != nil || !got.Overridden || got.Servers() != nil || got.XDSBootstrap != "" {
		t.Errorf("with --server, got %+v, %v", got, err)
	}
	later := write(t, withExtensions("extensions: [{name: apilb, extension: {version: 2, alternateServers: [b], more: true}}]"))
	if got, err = resolve(clientcmd.ConfigOverrides{}, later); err != nil || !slices.Equal(got.AlternateServers, []string{"b"}) {
		t.Errorf("a later version gave %+v, %v", got, err)
	}
	for want, extension := range map[string]string{"alternateServers[1]": "{alternateServers: [a, 'b:x']}", "must be a list": "{alternateServers: a}", `"servers"`: "{servers: []}"} {
		path := write(t, withExtensions("extensions: [{name: apilb, extension: "+extension+"}]"))
		if _, err := resolve(clientcmd.ConfigOverrides{}, path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("got %v, want %q and the file", err, want)
		}
	}
}

func TestAnEntryNeverGetsItsSiblingsExtension(t *testing.T) {
	path := write(t, `current-context: direct
clusters:
- {name: direct, cluster: {server: "https://a", extensions: [{name: apilb, extension: {alternateServers: [b]}}]}}
- {name: gateway, cluster: {server: "https://a", tls-server-name: gateway}}
- {name: balanced, cluster: {server: "https://z", extensions: [{name: apilb, extension: {alternateServers: [c]}}]}}
- {name: out, cluster: {server: "https://z", extensions: [{name: apilb, extension: {disabled: true, alternateServers: [c], xdsBootstrap: x}}]}}
contexts: [{name: direct, context: {cluster: direct}}, {name: gateway, context: {cluster: gateway}}, {name: out, context: {cluster: out}}]
`)
	for _, name := range []string{"gateway", "out"} {
		overrides := clientcmd.ConfigOverrides{CurrentContext: name}
		ours, oursErr := Resolve(Load(path, &overrides))
		theirs, theirsErr := resolve(overrides, path)
		for _, got := range []Resolved{ours, theirs} {
			if got.ClusterName != name || got.Servers() != nil || got.XDSBootstrap != "" || got.Alone() != (name == "out") {
				t.Errorf("%s gave %+v (%v, %v)", name, got, oursErr, theirsErr)
			}
		}
	}
	if got, err := Resolve(Load(path, &clientcmd.ConfigOverrides{Context: clientcmdapi.Context{Cluster: "balanced"}})); err != nil || got.Servers() == nil {
		t.Errorf("the twin of a disabled cluster gave %+v, %v", got, err)
	}
	if got, err := Resolve(Load(path, &clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: "https://a"}})); err != nil || !got.Alone() || got.Servers() != nil {
		t.Errorf("--server with an entry's own server gave %+v, %v", got, err)
	}
}

func FuzzSetAlternates(f *testing.F) {
	f.Add([]byte(plain))
	f.Add([]byte(withExtensions("extensions:\n- name: apilb\n  extension:\n    alternateServers: [a]")))
	f.Fuzz(func(t *testing.T, text []byte) {
		text, _ = textfile.Clean(text)
		if edited, err := SetAlternates(text, "prod", []string{"https://b:1"}); err == nil {
			if _, err := clientcmd.Load(edited); err != nil {
				t.Errorf("%q became %q: %v", text, edited, err)
			}
		}
	})
}
