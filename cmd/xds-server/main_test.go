package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestBadInputStopsItAtOnce(t *testing.T) {
	file := func(text string) string {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	kubeconfig := func(cluster string) string {
		return file("current-context: c\ncontexts: [{name: c, context: {cluster: c}}]\nclusters: [{name: c, cluster: {" + cluster + "}}]")
	}
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	torn, unfinished := file("clusters: ["), file("version: 1\nchecks: [{name: a}]")
	for flags, want := range map[string]string{
		"--kubeconfig /no/such/file":                          "/no/such/file",
		"--kubeconfig " + torn:                                torn,
		"--kubeconfig " + file(""):                            "no cluster is configured",
		"--context other":                                     `"other"`,
		"--kubeconfig " + kubeconfig("server: 'https://a:x'"): `cluster "c": server`,
		"--kubeconfig " + kubeconfig("server: 'https://127.0.0.1:1', insecure-skip-tls-verify: true"): "verifies TLS",
		"--affinity sticky":                  "client, none, local, resource",
		"--discovery magic":                  "endpointslice, lease, static, dns",
		"--discovery static":                 "--static-servers or --static-file",
		"--discovery dns --dns-name example": "NAME:PORT",
		"--write-endpoints":                  "would read back",
		"--listen nowhere":                   "HOST:PORT",
		"--listen :18000":                    "--insecure-allow-plaintext",
		"--listen :18000 --tls-cert-file a":  "clients need credentials",
		"--token-audience apilb":             "need TLS",
		"--always-allow-groups a,,b":         "empty name",
		"--address-map a=b:c":                "--address-map",
		"--advertise-address 0.0.0.0:1":      "names no machine",
		"--etcd-servers etcd":                "https://HOST:PORT",
		"--checks-file /no/such/checks":      "/no/such/checks",
		"--checks-file " + unfinished:        "checks[0]: give either get or create",
		"--logging-format xml":               "text or json",
	} {
		cmd := newCommand()
		cmd.SetOut(io.Discard)
		cmd.SetArgs(append([]string{"--kubeconfig", kubeconfig("server: 'https://127.0.0.1:1'"), "--listen", "127.0.0.1:0"}, strings.Fields(flags)...))
		// A program that wrongly starts ends by itself.
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		if err := cmd.ExecuteContext(ctx); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", flags, err, want)
		}
		cancel()
	}
}
