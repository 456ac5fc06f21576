package api

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// The linter sees only direct imports. This sees all that an embedder links.
func TestEmbeddersLinkNothingOfTheServerSide(t *testing.T) {
	for library, heavy := range map[string][]string{
		"clientlb": {"go.etcd.io/", "go.uber.org/zap", "k8s.io/client-go/kubernetes\n"},
		"etcdlb":   nil,
	} {
		out := goTool(t, "list", "-deps", module+library)
		if !strings.Contains(out, module+"internal/client/pool\n") {
			t.Fatalf("go list %s does not name the pool", library)
		}
		for _, banned := range append(heavy, module+"internal/server/", module+"internal/cli/", "spf13/cobra", "controller-runtime", "envoyproxy/") {
			if strings.Contains(out, banned) {
				t.Errorf("%s depends on %s", library, banned)
			}
		}
	}
}

// Every node and every sidecar runs it, and most of an idle one's memory is its own code.
func TestTheProxyLinksNoTypedAPICommandOrServer(t *testing.T) {
	out := goTool(t, "list", "-deps", module+"cmd/apilb-proxy")
	if !strings.Contains(out, module+"internal/nodeproxy/reader\n") {
		t.Fatal("go list does not name the reader")
	}
	for _, banned := range []string{
		"k8s.io/api/", "k8s.io/client-go/kubernetes", "k8s.io/kube-openapi", "envoyproxy/", "go.etcd.io/", "spf13/cobra",
		module + "internal/cli/", module + "internal/cli\n", module + "internal/server/", module + "clientlb",
	} {
		if strings.Contains(out, banned) {
			t.Errorf("apilb-proxy depends on %s", banned)
		}
	}
}

func TestTheCommandLinksNothingOfEnvoy(t *testing.T) {
	if strings.Contains(goTool(t, "list", "-deps", module+"cmd/apilb"), "envoyproxy/") {
		t.Error("apilb depends on Envoy's generated code")
	}
}

func TestWhatHoldsOnlyValuesLinksNoGRPC(t *testing.T) {
	for _, name := range []string{"pkg/snapshot", "pkg/snapshot/parse", "proto/apilb/v1"} {
		if strings.Contains(goTool(t, "list", "-deps", module+name), "google.golang.org/grpc") {
			t.Errorf("%s depends on gRPC", name)
		}
	}
}

// The limits leave a little room, since sizes differ between platforms and releases of Go.
func TestClientlbAddsLittleToAProgram(t *testing.T) {
	const maxPackages, maxMegabytes = 180, 10.5
	measure := func(program string) (packages int, megabytes float64) {
		source, binary := "./testdata/"+program, filepath.Join(t.TempDir(), program)
		goTool(t, "build", "-buildvcs=false", "-ldflags=-s -w", "-o", binary, source)
		info, err := os.Stat(binary)
		if err != nil {
			t.Fatal(err)
		}
		return strings.Count(goTool(t, "list", "-deps", source), "\n"), float64(info.Size()) / 1e6
	}
	plainPackages, plainMegabytes := measure("plain")
	packages, megabytes := measure("balanced")
	packages, megabytes = packages-plainPackages, megabytes-plainMegabytes
	t.Logf("clientlb adds %d packages and %.1f MB to %d and %.1f", packages, megabytes, plainPackages, plainMegabytes)
	if packages > maxPackages || megabytes > maxMegabytes {
		t.Errorf("the limits are %d packages and %.1f MB: look for a new import with go list -deps ./clientlb", maxPackages, maxMegabytes)
	}
}

func goTool(t *testing.T, args ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), "go", args...)
	command.Stderr = t.Output()
	out, err := command.Output()
	if err != nil {
		t.Fatalf("go %q: %v", args, err)
	}
	return string(out)
}

// The linter keeps locks, the clock and I/O out of these, and cannot see a goroutine or a channel.
func TestTheRulesStartNoGoroutine(t *testing.T) {
	for _, dir := range []string{"detector", "client/apirequest", "client/budget", "client/retry", "client/session", "client/watch"} {
		names, err := filepath.Glob("../internal/" + dir + "/*.go")
		if err != nil || len(names) == 0 {
			t.Fatalf("%s has no files: %v", dir, err)
		}
		for _, name := range names {
			file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			for node := range ast.Preorder(file) {
				switch node.(type) {
				case *ast.GoStmt, *ast.ChanType, *ast.SelectStmt:
					t.Errorf("%s has a %T", name, node)
				}
			}
		}
	}
}
