package e2e

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/mod/modfile"
	"golang.org/x/mod/semver"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/client/apirequest"
)

func TestTheREADMEsVersionsAreWhatTheTestsRun(t *testing.T) {
	required := func(path string) (clientGo, goVersion string) {
		file := must(modfile.Parse(path, read(t, path), nil))(t)
		at := slices.IndexFunc(file.Require, func(r *modfile.Require) bool { return r.Mod.Path == "k8s.io/client-go" })
		return strings.TrimPrefix(file.Require[at].Mod.Version, "v"), strings.TrimPrefix(semver.MajorMinor("v"+file.Go.Version), "v")
	}
	oldest, goVersion := required("go.mod")
	newest, _ := required("e2e/go.mod")
	supported := programs.SupportedKubernetes
	guest := slices.Index(supported, programs.NewestPackagedKubernetes)
	readme := string(read(t, "README.md"))
	for row, want := range map[string][]string{
		"Kubernetes, all tests":    {supported[len(supported)-1], supported[len(supported)-2]},
		"Kubernetes, the promises": supported,
		"kubeadm and the kubelet":  supported[guest-1 : guest+1],
		"client-go":                {oldest, newest},
		"Go":                       {goVersion},
		"etcd":                     {strings.TrimPrefix(programs.EtcdVersion, "v")},
		"Envoy":                    {programs.EnvoyVersion},
	} {
		_, rest, _ := strings.Cut(readme, "\n| "+row+" |")
		cell, _, _ := strings.Cut(rest, "|")
		if got := regexp.MustCompile(`\d+(\.\d+)+`).FindAllString(cell, -1); !slices.Equal(got, want) {
			t.Errorf("the README has %q for %s, and the tests run %q", got, row, want)
		}
	}
	contains(t, string(read(t, "Makefile")), "\nVERSIONS ?= "+strings.Join(supported, " ")+"\n")
}

func TestTheServersAreOfTheChosenVersion(t *testing.T) {
	chosen, _, err := programs.ChosenKubernetes()
	cluster.Must(t, err)
	if got := must(shared(t).Servers[0].Admin.Discovery().ServerVersion())(t).GitVersion; !strings.HasPrefix(got, "v"+chosen) {
		t.Errorf("the servers are %s, want %s", got, chosen)
	}
}

// Go would pass over a name that matches no test.
func TestEachTestOfThePromisesExists(t *testing.T) {
	_, rest, _ := strings.Cut(string(read(t, "Makefile")), "\nPROMISES := ")
	list, _, _ := strings.Cut(rest, "\nVERSIONS")
	contains(t, list, "TestPromisesHoldThroughEachFault")
	var source strings.Builder
	for _, path := range must(filepath.Glob("*_test.go"))(t) {
		source.Write(read(t, "e2e/"+path))
	}
	for _, name := range regexp.MustCompile(`Test\w+`).FindAllString(list, -1) {
		if !strings.Contains(source.String(), "\nfunc "+name) {
			t.Errorf("the Makefile names %s, which is gone", name)
		}
	}
}

// A release of Kubernetes can add a group, which the balancer would then take for a custom resource's.
func TestEveryBuiltInGroupIsKnown(t *testing.T) {
	c := shared(t)
	out := cluster.Command(t, kubectl(t), "--kubeconfig", c.Kubeconfig(t), "get", "apiservices", "-l", "kube-aggregator.kubernetes.io/automanaged=onstart",
		"-o", "jsonpath={.items[*].spec.group}").OK(t)
	contains(t, out, "coordination.k8s.io")
	for group := range strings.FieldsSeq(out) {
		if request := (apirequest.Request{Resource: group + "/things"}); request.Custom() {
			t.Errorf("apirequest does not know the group %s", group)
		}
	}
}
