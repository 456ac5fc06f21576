package discovery

import (
	"slices"
	"strings"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/apilb/apilb/internal/endpoint/address"
)

const static = "# Ours\n\n https://10.0.0.1:6443/\tNode=CP-1 zone=a weight=5 # first\n[FD00::2]:6443\n"

func TestParseStatic(t *testing.T) {
	want := []Member{{Address: "10.0.0.1:6443", Node: "cp-1", Zone: "a", Weight: 5}, {Address: "[fd00::2]:6443"}}
	if got, err := ParseStatic(static); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for want, text := range map[string]string{"no servers": "# none", "line 2": "a:1\na:1 b:1", "must be https": "http://a:1", "drain it": "a:1 weight=0"} {
		if _, err := ParseStatic(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestAListIsReadAsMeantOrRefused(t *testing.T) {
	want := []Member{{Address: "192.0.2.11:6443", Node: "cp-1", Zone: "a", Weight: 50}}
	for _, text := range []string{
		"192.0.2.11:6443 node=cp-1,zone=a,weight=50", "192.0.2.11:6443, node=cp-1, zone=a, weight=050,", "192.0.2.11:6443;node=cp-1;zone=a;weight=50",
		`"192.0.2.11:6443" node='cp-1' zone="a" "weight=50"`, "192.0.2.11:6443 node=cp-1 zone=“a” weight=50",
		"192.0.2.11:6443 node=cp-1 weight=50\nhttps://192.0.2.11:6443/ zone=a weight=50",
	} {
		if got, err := ParseStatic(text); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
	for text, want := range map[string]string{
		"a:1 weight=5\nA:1 weight=7": "line 2: a:1 has both weight=5 and weight=7", "a:1 node=x node=y": "both node=x and node=y",
		"a:1 node=x/zone=y": "is not node=NAME", `a:1 zone="eu west"`: "is not node=NAME", "a:1 zone=a\u200b": `\u200b`, "a:1 zone=a,b": `"b" is not`,
		"a:1,b:1": "a line of its own", "a:1 weight=1,000": `"000" is not`, "6443": "not a server's URL",
		"10.0.0.256:6443": "not an IP address", "10.0.0.01:6443": "leading zeros",
	} {
		if _, err := ParseStatic(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestLookupTakesWhatCheckDNSNameDoes(t *testing.T) {
	const name = " 10.0.0.1:06443/"
	if got, err := NewResolver("").Lookup(t.Context(), name); CheckDNSName(name) != nil || err != nil || got[0].Address != "10.0.0.1:6443" {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzParseStatic(f *testing.F) {
	f.Add(static)
	f.Fuzz(func(t *testing.T, text string) {
		members, _ := ParseStatic(text)
		for _, m := range members {
			if again, err := address.HostPort(m.Address); again != m.Address || err != nil {
				t.Errorf("%q gave the address %q", text, m.Address)
			}
		}
	})
}

func TestFromSlice(t *testing.T) {
	got := fromSlice(&discoveryv1.EndpointSlice{
		Ports: []discoveryv1.EndpointPort{{Name: new("other"), Port: new(int32(1))}, {Name: new("https"), Port: new(int32(6443))}},
		Endpoints: []discoveryv1.Endpoint{
			{Addresses: []string{"fd00:0::1", "fd00::9"}}, {}, {Addresses: []string{"fd00::2"}, Conditions: discoveryv1.EndpointConditions{Ready: new(false)}},
		},
	})
	if !slices.Equal(got, []Member{{Address: "[fd00::1]:6443"}}) {
		t.Errorf("got %+v", got)
	}
}
