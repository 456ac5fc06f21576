// Package programs finds or installs the real programs that the tests run, and
// keeps them in a cache folder: $APILB_CACHE, or "apilb" in the user's.
package programs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
)

// Name is a program's.
type Name string

// The programs.
const (
	APIServer         Name = "kube-apiserver"
	ControllerManager Name = "kube-controller-manager"
	Scheduler         Name = "kube-scheduler"
	KubeProxy         Name = "kube-proxy"
	Kubectl           Name = "kubectl"
	Etcd              Name = "etcd"
	Envoy             Name = "envoy"
	Helm              Name = "helm"
	Prometheus        Name = "prometheus"
	// PreviousAPIServer is one minor version behind APIServer.
	PreviousAPIServer Name = "previous-kube-apiserver"
	// Python has the official Kubernetes client.
	Python   Name = "python"
	Chromium Name = "chromium"
	HAProxy  Name = "haproxy"
	Nginx    Name = "nginx"
	// XDSServer, APILB and APILBProxy are built from this checkout.
	XDSServer  Name = "xds-server"
	APILB      Name = "apilb"
	APILBProxy Name = "apilb-proxy"
)

// Require makes the programs ready for Path, here and in child processes. Call
// it before entering a network namespace, which has no way out.
func Require(names ...Name) error { return require(provide, names) }

// RequireReleased is Require for our own programs as a release builds them: static and stripped.
func RequireReleased(names ...Name) error { return require(static, names) }

func require(provide func(Name) (string, error), names []Name) error {
	for _, name := range names {
		if os.Getenv(name.variable()) != "" {
			continue
		}
		path, err := provide(name)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if err := os.Setenv(name.variable(), path); err != nil {
			return err
		}
	}
	return nil
}

// FetchModules downloads all that "go mod tidy" reads in a module that imports ours.
func FetchModules() error {
	dir, err := os.MkdirTemp("", "apilb-importer-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	const module = "github.com/apilb/apilb"
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "go.mod"), fmt.Appendf(nil, "module importer\ngo 1.26.0\nrequire %s v0.0.0\nreplace %[1]s => %[2]q\n", module, Root()), 0o600),
		os.WriteFile(filepath.Join(dir, "importer.go"), fmt.Appendf(nil, "package importer\nimport (_ %q; _ %q)\n", module+"/clientlb", "k8s.io/client-go/kubernetes"), 0o600),
		run(dir, "env", "GOWORK=off", "go", "mod", "tidy"),
	)
}

// Path returns where a required program is, or "".
func Path(name Name) string { return os.Getenv(name.variable()) }

// variable may also be set by the user, to choose a program.
func (n Name) variable() string {
	return "APILB_E2E_" + strings.ToUpper(strings.ReplaceAll(string(n), "-", "_"))
}

// Root returns the checkout's top folder.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// provide finds or installs a program in the cache, which no other run changes meanwhile.
func provide(name Name) (string, error) {
	userCache, _ := os.UserCacheDir()
	cache, err := filepath.Abs(cmp.Or(os.Getenv("APILB_CACHE"), filepath.Join(cmp.Or(userCache, os.TempDir()), "apilb")))
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(cache, 0o750); err != nil {
		return "", fmt.Errorf("%w; set APILB_CACHE to a folder that you can write", err)
	}
	lock, err := os.Open(cache)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", err
	}
	return find(cache, name)
}

func find(cache string, name Name) (string, error) {
	if program, commit, found := strings.Cut(string(name), ofRelease); found {
		return release(cache, commit, Name(program))
	}
	chosen, previous, err := ChosenKubernetes()
	if err != nil {
		return "", err
	}
	switch name {
	case APIServer, ControllerManager, Scheduler, KubeProxy, Kubectl:
		return kubernetes(cache, chosen, name)
	case PreviousAPIServer:
		if previous == "" {
			return "", fmt.Errorf("no supported version is older than %s", chosen)
		}
		return kubernetes(cache, previous, APIServer)
	case Etcd:
		return etcd(cache)
	case Envoy:
		return envoy(cache)
	case Helm:
		return helm(cache)
	case Prometheus:
		return prometheus(cache)
	case Python:
		return python(cache)
	case Fabric8, Java:
		return client(cache, name, fromMaven)
	case Kopf:
		return client(cache, name, fromPyPI)
	case JavaScript:
		return javaScript(cache)
	case XDSServer, APILB, APILBProxy:
		return own(name)
	default:
		return system(name)
	}
}

func prometheus(cache string) (string, error) {
	if path, err := exec.LookPath("prometheus"); err == nil {
		return path, nil
	}
	dir := filepath.Join(cache, "prometheus")
	return filepath.Join(dir, "bin", "prometheus"), conda(dir, "Prometheus", "prometheus")
}

func system(name Name) (string, error) {
	for _, candidate := range []string{string(name), "/usr/sbin/" + string(name), string(name) + "-browser"} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	packages := map[Name]string{Nginx: "nginx libnginx-mod-stream"}
	return "", fmt.Errorf("not on PATH: install it (on Debian: apt-get install %s), or set %s", cmp.Or(packages[name], string(name)), name.variable())
}

func say(format string, args ...any) { fmt.Fprintf(os.Stderr, "==> "+format+"\n", args...) }

func run(dir string, args ...string) error {
	_, err := output(dir, args...)
	return err
}

func output(dir string, args ...string) (string, error) {
	cmd := exec.CommandContext(context.Background(), args[0], args[1:]...)
	cmd.Dir = dir
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", strings.Join(args, " "), err, out, stderr.String())
	}
	return strings.TrimSpace(string(out)), nil
}

// install fills a folder once. An install that was interrupted is done again.
func install(dir, what string, fill func() error) error {
	done := filepath.Join(dir, ".installed")
	if _, err := os.Stat(done); err == nil {
		return nil
	}
	say("Fetching %s into %s", what, dir)
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := fill(); err != nil {
		return err
	}
	return os.WriteFile(done, nil, 0o600)
}
