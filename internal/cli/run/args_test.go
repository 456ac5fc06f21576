package run

import (
	"strings"
	"testing"
)

func TestWhatRunSeesInACommandLine(t *testing.T) {
	type seen struct {
		ownFiles           int
		direct, kubeconfig string
	}
	for text, want := range map[string]seen{
		"kubectl config use-context a":                  {ownFiles: 2},
		"/bin/oc -n x -v6 --context=a config view":      {ownFiles: 6},
		"kubectl apilb status":                          {ownFiles: 2},
		"kubectl -n config get configmap config":        {},
		"kubectl -n":                                    {},
		"git config -s x":                               {},
		"kubectl get pods -s https://a":                 {direct: "-s"},
		"kubectl get pods --insecure-skip-tls-verify":   {direct: "--insecure-skip-tls-verify"},
		"helm list --kube-token=t":                      {direct: "--kube-token"},
		"kubectl exec p -- x --server a --kubeconfig b": {},
		"scheduler --kubeconfig a -kubeconfig=b=c":      {kubeconfig: "b=c"},
		"scheduler --kubeconfig":                        {},
	} {
		line := CommandLine(strings.Fields(text))
		path, at := line.kubeconfig()
		if got := (seen{line.needsOwnFiles(), line.directFlag(), path}); got != want || !strings.HasSuffix(line[at], path) {
			t.Errorf("%s: got %+v, want %+v", text, got, want)
		}
	}
}
