package cli

import (
	"slices"
	"strings"
	"testing"
)

// Only the arguments are read here. The commands themselves would change this machine, so they run in e2e/guest.
func TestNodeInstallArguments(t *testing.T) {
	o, err := installOptions([]string{"192.0.2.11", " HTTPS://CP2.example:8443/,", "192.0.2.11:6443\r", "2001:db8::1"}, []string{"sha256:" + strings.Repeat("0", 64)})
	if want := []string{"192.0.2.11:6443", "cp2.example:8443", "[2001:db8::1]:6443"}; err != nil || !slices.Equal(o.APIServers, want) || len(o.Pins) != 1 {
		t.Errorf("got %+v, %v", o, err)
	}
	for text, want := range map[string]string{
		"127.0.0.1:7445": "is this machine", "localhost": "is this machine", "0.0.0.0": "is this machine",
		"false": "--pods=false",
		"6443":  "an apiserver's address", "a --listen=:1": "an apiserver's address", "a\nB=c": "an apiserver's address", "$HOST": "an apiserver's address",
	} {
		if _, err := installOptions([]string{text}, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestNodeSetEndpointArgument(t *testing.T) {
	for text, want := range map[string]string{
		"HTTPS://LB.example:6443/\r": "lb.example:6443", "127.0.0.1:7445": "127.0.0.1:7445", "[2001:db8::1]:8443": "[2001:db8::1]:8443",
		"localhost:7445": "is this machine", "127.0.0.1:6443": "is this machine", "lb.example": "the endpoint: ",
	} {
		got, err := parseEndpoint(text)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}
