package programs

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/mod/modfile"
	"golang.org/x/mod/semver"
)

// SupportedKubernetes has the tested release of each supported minor version, oldest first. The README lists them.
var SupportedKubernetes = []string{"1.33.4", "1.34.3", "1.35.12", "1.36.8", "1.37.3"}

const (
	// NextKubernetes is the candidate for the next release, and nextGo the toolchain that Go fetches to build it.
	NextKubernetes, nextGo = "1.38.0-rc.0", "go1.27.3"
	// NewestPackagedKubernetes is the last release that conda-forge has. Later ones are built from their Go module.
	NewestPackagedKubernetes = "1.34.3"

	versionVariable  = "APILB_KUBERNETES_VERSION"
	kubernetesModule = "k8s.io/kubernetes"
)

// ChosenKubernetes returns the release under test, and that of the minor version before it, if that is supported.
func ChosenKubernetes() (chosen, previous string, err error) {
	known := append(slices.Clone(SupportedKubernetes), NextKubernetes)
	at := len(SupportedKubernetes) - 1
	if wanted := strings.TrimPrefix(strings.TrimSpace(os.Getenv(versionVariable)), "v"); wanted != "" {
		at = slices.IndexFunc(known, func(version string) bool { return wanted == version || "v"+wanted == semver.MajorMinor("v"+version) })
		if at < 0 {
			return "", "", fmt.Errorf("%s is %q: choose one of %s, or its minor version", versionVariable, wanted, strings.Join(known, ", "))
		}
	}
	if at > 0 {
		previous = known[at-1]
	}
	return known[at], previous, nil
}

func kubernetes(cache, version string, name Name) (string, error) {
	dir := filepath.Join(cache, "kubernetes-"+version)
	if semver.Compare("v"+version, "v"+NewestPackagedKubernetes) <= 0 {
		return filepath.Join(dir, "bin", string(name)), conda(dir, "Kubernetes "+version, "kubernetes-server="+version, "kubernetes-client="+version)
	}
	if err := install(dir, "the source of Kubernetes "+version, func() error { return writeKubernetesModule(dir, version) }); err != nil {
		return "", err
	}
	// Go moves a program into place only when it is whole.
	path := filepath.Join(dir, "bin", string(name))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	say("Building %s %s, once. An apiserver takes about five minutes on two cores; %s=%s needs no build.", name, version, versionVariable, NewestPackagedKubernetes)
	return path, run(dir, goFor(version, "build", "-mod=mod", "-buildvcs=false", "-trimpath", "-gcflags=all=-dwarf=false",
		"-ldflags=-s -w "+versionFlags(version), "-o", path, kubernetesModule+"/cmd/"+string(name))...)
}

// goFor returns a go command for the source of a release.
func goFor(version string, args ...string) []string {
	env := []string{"env", "CGO_ENABLED=0", "GOWORK=off", "GOGC=400"}
	if version == NextKubernetes {
		env = append(env, "GOTOOLCHAIN="+nextGo)
	}
	return slices.Concat(env, []string{"go"}, args)
}

// writeKubernetesModule makes a module that can build Kubernetes. Its own go.mod replaces k8s.io/api and
// the like with folders that its download lacks, so this one takes the published copies of the same release.
func writeKubernetesModule(dir, version string) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	path, err := output(dir, goFor(version, "list", "-m", "-f", "{{.GoMod}}", kubernetesModule+"@v"+version)...)
	if err != nil {
		return err
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	theirs, err := modfile.Parse(path, text, nil)
	if err != nil {
		return err
	}
	ours := fmt.Appendf(nil, "module kubernetes\ngo %s\nrequire %s v%s\n", theirs.Go.Version, kubernetesModule, version)
	for _, setting := range theirs.Godebug {
		ours = fmt.Appendf(ours, "godebug %s=%s\n", setting.Key, setting.Value)
	}
	for _, staged := range theirs.Replace {
		ours = fmt.Appendf(ours, "replace %s => %[1]s v0%s\n", staged.Old.Path, strings.TrimPrefix(version, "1"))
	}
	return os.WriteFile(filepath.Join(dir, "go.mod"), ours, 0o600)
}

// versionFlags are the linker's flags that tell a program its version, on which its features depend.
func versionFlags(version string) string {
	var flags []string
	for _, pkg := range []string{"k8s.io/component-base/version", "k8s.io/client-go/pkg/version"} {
		flags = append(flags, fmt.Sprintf("-X %s.gitVersion=v%s -X %[1]s.gitMajor=1 -X %[1]s.gitMinor=%[3]s", pkg, version, strings.Split(version, ".")[1]))
	}
	return strings.Join(flags, " ")
}
