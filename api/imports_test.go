package api

import (
	"os/exec"
	"strings"
	"testing"
)

// The linter sees only direct imports. This sees all that an embedder links.
func TestEmbeddersLinkNothingOfTheServerSide(t *testing.T) {
	for library, heavy := range map[string][]string{
		"clientlb": {"go.etcd.io/", "go.uber.org/zap", "k8s.io/client-go/kubernetes\n"},
		"etcdlb":   nil,
	} {
		out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", module+library).Output()
		if err != nil || !strings.Contains(string(out), module+"internal/client/pool\n") {
			t.Fatalf("go list %s: %v", library, err)
		}
		for _, banned := range append(heavy, module+"internal/server/", module+"internal/cli/", "spf13/cobra", "controller-runtime") {
			if strings.Contains(string(out), banned) {
				t.Errorf("%s depends on %s", library, banned)
			}
		}
	}
}
