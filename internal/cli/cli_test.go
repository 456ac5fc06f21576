package cli

import (
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/program/version"
)

func execute(args ...string) (string, error) {
	var out strings.Builder
	cmd := NewCommand()
	cmd.SetOut(&out)
	cmd.SetArgs(args)
	err := cmd.Execute()
	return out.String(), err
}

func TestBootstrapClient(t *testing.T) {
	out, err := execute("bootstrap", "client", "--xds-server", "127.0.0.1:18000")
	want := `{"xds_servers":[{"server_uri":"127.0.0.1:18000","channel_creds":[{"type":"insecure"}],"server_features":["xds_v3","ignore_resource_deletion"]}],"node":{"id":"apilb-client"}}`
	if got := strings.Join(strings.Fields(out), ""); got != want || err != nil {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestVersionIsACommandAndAFlag(t *testing.T) {
	for _, arg := range []string{"version", "--version"} {
		if out, err := execute(arg); out != "apilb version "+version.String()+"\n" || err != nil {
			t.Errorf("%s: got %q, %v", arg, out, err)
		}
	}
}

func TestAnIDStaysTextInEnvoysConfig(t *testing.T) {
	id := "a\"b'\nadmin: {address: x}\n# \t*&"
	out, err := execute("bootstrap", "envoy", "--id", id)
	var config struct {
		Admin *struct{}
		Node  struct{ ID string }
	}
	if err != nil || yaml.Unmarshal([]byte(out), &config) != nil || config.Node.ID != id || config.Admin != nil || !strings.Contains(out, "idle_timeout: 0s") {
		t.Errorf("got %+v, %v in\n%s", config, err, out)
	}
}

func TestBadFlagsNameTheCauseAndTheChoices(t *testing.T) {
	for args, want := range map[string]string{
		"bootstrap nginx":                              "client or envoy",
		"bootstrap client --xds-server nowhere":        "--xds-server: \"nowhere\" is not HOST:PORT",
		"bootstrap client --xds-cert-file a":           "must be given together",
		"bootstrap envoy --admin-address 0.0.0.0:9901": "no authentication",
		"bootstrap envoy --listen nowhere":             "--listen",
		"bootstrap envoy --apiserver-affinity sticky":  "client, none, local, resource",
		"bootstrap envoy --xds-server-name a":          "given a CA",
		"bootstrap envoy --apiserver-endpoints a:1/x":  "with no path",
		"proxy --xds-bootstrap /no/such.json":          "/no/such.json",
		"proxy --certificate-authority /no/such.crt":   "--certificate-authority",
		"proxy --serving-dir /no/such":                 "--certificate-authority",
		"proxy --identity kubelet.conf":                "add --serving-dir",
		"kubeconfig --sidecar-ca ca.crt":               "add --sidecar",
		"status -o xml":                                "table, wide, json, yaml",
		"weight a 0":                                   "drain it",
		"weight a heavy":                               "whole number",
		"drain a --kubeconfig /no/such":                "/no/such",
		"roll a":                                       "after --",
		"roll --min-serving 0 -- true":                 "at least 1",
		"register --weight 0":                          "--weight",
	} {
		if _, err := execute(strings.Fields(args)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
