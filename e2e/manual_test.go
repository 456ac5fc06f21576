package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/sandbox"
)

// reader follows pages of the manual word for word, in a home folder of their own.
type reader struct {
	cluster *cluster.Cluster
	home    string
}

func newReader(t *testing.T, c *cluster.Cluster) reader {
	r := reader{c, cluster.Dir(t)}
	c.ServeAdvertised(t)
	cluster.Must(t, os.Mkdir(filepath.Join(r.home, ".kube"), 0o700))
	r.write(t, ".kube/config", must(os.ReadFile(c.Kubeconfig(t)))(t))
	r.write(t, "go.sum", read(t, "go.sum"))
	return r
}

func read(t *testing.T, path string) []byte {
	return must(os.ReadFile(filepath.Join(programs.Root(), path)))(t)
}

func (r reader) write(t *testing.T, name string, text []byte) {
	cluster.Must(t, os.WriteFile(filepath.Join(r.home, name), text, 0o600))
}

// shell returns the command line for a script. Go keeps its caches, which have
// all that it needs, since there is no network here.
func (r reader) shell(script string) []string {
	const prelude = `export GOPATH="$(go env GOPATH)" GOMODCACHE="$(go env GOMODCACHE)" GOCACHE="$(go env GOCACHE)" GOPROXY=off GOSUMDB=off GOWORK=off
export HOME="$1" PATH="$3:$PATH" GOFLAGS="-buildvcs=false -race=$4 -ldflags=-w"
unset KUBECONFIG APILB_XDS_BOOTSTRAP MAKEFLAGS
CLONE=$2
make() { command make -C "$CLONE" BIN="$HOME/bin" "$@"; }
cd
`
	path := filepath.Dir(programs.Path(programs.APILB)) + ":" + filepath.Dir(programs.Path(programs.Kubectl))
	return []string{"sh", "-ec", prelude + script, "sh", r.home, programs.Root(), path, fmt.Sprint(programs.Race)}
}

var codeBlock = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```")

const operatorHeading = "## A controller-runtime operator"

// follow runs every block of a page, and returns what they printed and the last of them.
func (r reader) follow(t *testing.T, page string) (out, last string) {
	for _, block := range codeBlock.FindAllStringSubmatch(page, -1) {
		language, text := block[1], block[2]
		command, background := strings.CutSuffix(text, " &\n")
		switch {
		case language == "go":
			r.write(t, "main.go", []byte(text))
		case language != "sh":
			t.Fatalf("this block cannot be run:\n%s", text)
		case background:
			server := cluster.Spawn(t, "xds-server", r.shell("exec "+command)...)
			server.Await(t, "finds the apiservers", func() error {
				return cluster.Expect(strings.Count(server.Log(), `"health": "healthy"`) >= len(r.cluster.Servers), "its log is %s", server.Log())
			})
		default:
			last = text
			out += cluster.Command(t, r.shell(last)...).OK(t)
		}
	}
	return out, last
}

func TestTheManualWordForWord(t *testing.T) {
	c := shared(t)
	r := newReader(t, c)
	// Package install tests the README's ways to install, and "make test" is what runs this.
	t.Run("README", func(t *testing.T) {
		readme := string(read(t, "README.md"))
		contains(t, readme, "```sh\nmake demo\nmake test\n```")
		contains(t, string(read(t, ".ci/run")), "\nmake test\n")
		contains(t, cluster.Command(t, r.shell("make demo")...).OK(t), "SUMMARY")
	})
	t.Run("getting started, and a Go program", func(t *testing.T) {
		out, _ := r.follow(t, string(read(t, "docs/getting-started.md")))
		contains(t, out, "[pass] xds-server answers", "kube-system", " drained\n", " undrained\n")

		steps, _, _ := strings.Cut(string(read(t, "docs/go-clients.md")), operatorHeading)
		out, withXDS := r.follow(t, steps)
		contains(t, out, " pods, from https://")

		c.Servers[0].Kill()
		failsOver := func(script string) {
			t.Helper()
			out := cluster.Command(t, r.shell(script)...).OK(t)
			if !strings.Contains(out, " pods, from https://") || strings.Contains(out, c.Servers[0].Advertised) {
				t.Errorf("without the kubeconfig's server, %q printed %q", script, out)
			}
		}
		failsOver("go run .")
		// Without the kubeconfig's list of servers, only xds-server can name another.
		r.write(t, ".kube/config", must(os.ReadFile(c.Kubeconfig(t)))(t))
		failsOver(withXDS)
	})
}

// There is no container runtime, so xds-server runs here in place of the pods and the port-forward to them.
func TestTheManualsDeployment(t *testing.T) {
	if !sandbox.Inside() {
		cluster.Lacks(t, "the port-forward's port is fixed, so it needs a network namespace")
	}
	c := shared(t)
	r := newReader(t, c)
	cluster.Must(t, os.Symlink(filepath.Join(programs.Root(), "deploy"), filepath.Join(r.home, "deploy")))
	var blocks []string
	for _, block := range codeBlock.FindAllStringSubmatch(string(read(t, "docs/deploying.md")), -1) {
		if block[1] == "sh" {
			blocks = append(blocks, regexp.MustCompile(`(?m)^(docker |kubectl .* port-forward ).*\n`).ReplaceAllString(block[2], ""))
		}
	}
	run := func(script string) string {
		prelude := fmt.Sprintf("IMAGE=registry.example/apilb:mine PATH=%q:$PATH\n", filepath.Dir(cluster.Program(t, programs.APILB)))
		return cluster.Command(t, r.shell(prelude+script)...).OK(t)
	}
	contains(t, run(strings.Join(blocks[:3], "")+"kubectl -n apilb-system get deployment xds-server -o yaml"), "image: registry.example/apilb:mine")
	contains(t, run(blocks[4]+"kubectl get configmap apilb -o yaml"), "bootstrap.json:", "ca.crt:")

	secret := must(c.Servers[0].Admin.CoreV1().Secrets("apilb-system").Get(t.Context(), "xds-server-tls", metav1.GetOptions{}))(t)
	cluster.Spawn(t, "xds-server", cluster.Program(t, programs.XDSServer), cluster.AddressMap(), "--listen=127.0.0.1:18000", "--token-audience=apilb",
		"--kubeconfig", c.KubeconfigFor(t, c.Servers[0], token(t, c, "apilb-system", "xds-server")),
		"--tls-cert-file", cluster.File(t, "tls.crt", secret.Data["tls.crt"]), "--tls-private-key-file", cluster.File(t, "tls.key", secret.Data["tls.key"]),
	).AwaitLog(t, "Health changed")
	// The history shows that the page's token has the role.
	contains(t, run(blocks[3]+"apilb history"), c.Servers[2].Advertised, "started")
}

func TestTheManualsOperator(t *testing.T) {
	if !sandbox.Inside() {
		cluster.Lacks(t, "the manager's metrics port is fixed, so it needs a network namespace")
	}
	c := shared(t)
	_, section, _ := strings.Cut(string(read(t, "docs/go-clients.md")), operatorHeading)
	source, program := cluster.File(t, "main.go", []byte(codeBlock.FindStringSubmatch(section)[2])), filepath.Join(cluster.Dir(t), "operator")
	cluster.Command(t, "go", "build", fmt.Sprint("-race=", programs.Race), "-ldflags=-s -w", "-o", program, source).OK(t)

	operator := cluster.Spawn(t, "operator", program, "--kubeconfig", c.Kubeconfig(t), "--xds-bootstrap", c.XDS(t).Bootstrap)
	operator.AwaitPort(t, "127.0.0.1:8080")
	operator.Await(t, "shows the balancer among its metrics", func() error {
		text, err := fetch(http.DefaultClient, "http://127.0.0.1:8080/metrics")
		return cluster.Expect(strings.Contains(text, fmt.Sprintf("apilb_client_server_healthy{server=%q} 1", c.Servers[2].Address)), "they are %s (%v)", text, err)
	})
	if code := operator.Stop(t); code != 0 {
		t.Errorf("SIGTERM gave exit code %d:\n%s", code, operator.Log())
	}
}
