package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

func TestASidecarsKubeconfigHasATLSNameOnlyWhereItMust(t *testing.T) {
	original, current, old := filepath.Join(t.TempDir(), "kubeconfig"), t.TempDir(), "../nodeproxy/servingca/testdata/version1"
	_, err := servingca.Open(current)
	for _, err := range []error{
		err,
		os.WriteFile(original, []byte(`{current-context: c, contexts: [{name: c, context: {cluster: c}}],
  clusters: [{name: c, cluster: {server: "https://192.0.2.1:6443", tls-server-name: api.example}}]}`), 0o600),
		servingca.SaveAddresses(current, servingca.Addresses{Listen: "127.0.0.1:7445", Reading: "127.0.0.1:17445"}),
		servingca.SaveAddresses(current, servingca.Addresses{Listen: "[::]:8445", Reading: "127.0.0.1:18445", OnlyListenIsHeld: true}),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, test := range []struct{ flags, dir, server, name, note string }{
		{"127.0.0.1:7445", current, "127.0.0.1:17445", "", "reads every caller.\n"},
		{"localhost:7445", current, "127.0.0.1:17445", "", "reads every caller.\n"},
		{"127.0.0.1:17445", current, "127.0.0.1:17445", "", ""},
		{"127.0.0.1:8445", current, "127.0.0.1:18445", "", "for a kubelet add --sidecar-by-name"},
		{"127.0.0.1:8445 --sidecar-by-name", current, "127.0.0.1:8445", servingca.Name, ""},
		{"192.0.2.7:8445", current, "192.0.2.7:8445", servingca.Name, "--sidecar 127.0.0.1:18445"},
		{"127.0.0.2:7445", current, "127.0.0.2:7445", servingca.Name, "no reading address"},
		{"127.0.0.1:7445", old, "127.0.0.1:7445", servingca.Name, "Restart the proxy with this release"},
		{"127.0.0.1:7445", "", "127.0.0.1:7445", "api.example", "certificate has 127.0.0.1"},
	} {
		args := append([]string{"kubeconfig", "--kubeconfig", original, "--sidecar"}, strings.Fields(test.flags)...)
		if test.dir != "" {
			args = append(args, "--sidecar-ca", filepath.Join(test.dir, "ca.crt"))
		}
		var out, note strings.Builder
		cmd := NewCommand()
		cmd.SetOut(&out)
		cmd.SetErr(&note)
		cmd.SetArgs(args)
		if err := cmd.Execute(); err != nil {
			t.Fatalf("%v: %v", args, err)
		}
		config, err := clientcmd.Load([]byte(out.String()))
		if err != nil {
			t.Fatal(err)
		}
		got := config.Clusters["c"]
		if got.Server != "https://"+test.server || got.TLSServerName != test.name || !strings.Contains(note.String(), test.note) || test.note == "" && note.Len() > 0 {
			t.Errorf("%+v: got %s, %q and %q", test, got.Server, got.TLSServerName, note.String())
		}
	}
}
