package policy

import (
	_ "embed"
	"strings"
	"testing"

	"github.com/apilb/apilb/pkg/balancer"
)

// version1 must open in every later release.
//
//go:embed testdata/version1.yaml
var version1 string

func TestFormat(t *testing.T) {
	for _, text := range []string{
		version1, "\ufeff" + strings.ReplaceAll(version1, "\n", " \r\n"),
		`{"Version": 1, "AFFINITY": "Local", "servers": {"https://10.0.0.1:6443/": {"Weight": 50}, " CP-1": {"drain": true, "weight": 7}}}`,
	} {
		p, err := Parse(text)
		if err != nil {
			t.Fatal(err)
		}
		written, _ := p.Marshal()
		if weight, drain := p.For("10.0.0.1:6443", "cp-1"); weight != 50 || !drain || p.Affinity != balancer.AffinityLocal || written != version1 {
			t.Errorf("%q: got weight %d, drain %t, and\n%s", text, weight, drain, written)
		}
	}
}

func TestInvalidPolicies(t *testing.T) {
	for want, text := range map[string]string{
		`add the line "version: 1"`:        "affinity: none",
		"reads version 1":                  "version: 2",
		`unknown field "servers[a].drian"`: "version: 1\nservers: {a: {drian: true}}",
		`unknown field "records"`:          "version: 1\nrecords: {}",
		"drain it":                         "version: 1\nservers: {a: {weight: 0}}",
		"must be a whole number":           "version: 1\nservers: {a: {weight: 1.5}}",
		"listed twice":                     "version: 1\nservers: {a: {}, A: {}}",
		"line 2: a second document":        "version: 1\n---\nservers: {a: {drain: true}}",
		`line 3: YAML takes an address in brackets for a list: put it in quotes, as "[fd00::12]:6443"`: "version: 1\nservers:\n  [fd00::12]:6443: {drain: true}",
		`as "[fd00::12]"`:               "version: 1\nservers: {[fd00::12]: {drain: true}}",
		"servers[a].drain: given twice": "version: 1\nservers: {a: {drain: true, Drain: false}}",
		"servers[a]: given twice":       `{"version": 1, "servers": {"a": {"drain": true}, "a": {"weight": 5}}}`,
		"must be true or false":         "version: 1\nservers: {a: {drain}}",
		"larger than the limit":         strings.Repeat("#", maxText+1),
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAValueMeansWhatItSays(t *testing.T) {
	for _, text := range []string{
		"version: 1\nservers: {a: {weight: 050, drain: true}}", `{"version": "1", "servers": {"a": {"weight": " 50", "drain": "True"}}}`,
		"version: '1'\nservers: {a: {weight: \"50\", drain: yes}}", "version: 1.0\nservers: {a: {weight: 0x32, drain: ON}}",
		"---\n# Ours\n---\nversion: 1\nservers: {a: {weight: 5e1, drain: y}}\n---\n",
		"version: 1\nservers:\n  b: &b {weight: 5_0}\n  a: {<<: *b, drain: true}\n  c: *b\n  d:\n  e: {weight: , drain: ~}",
	} {
		p, err := Parse(text)
		if weight, drain := p.For("a:1", ""); err != nil || weight != 50 || !drain {
			t.Errorf("%q: got weight %d, drain %t, %v", text, weight, drain, err)
		}
	}
	for _, node := range []string{"no", "on", "null", "010", "1e3", "1.10", "0x1f", "2026-01-02"} {
		p, _ := Parse("version: 1\nservers:\n  " + node + ": {drain: true}")
		written, _ := p.Marshal()
		p, err := Parse(written)
		if _, drain := p.For("a:1", node); err != nil || !drain {
			t.Errorf("the node %s is not drained by %q: %v", node, written, err)
		}
	}
}

func TestUnmatched(t *testing.T) {
	nodes := map[string]string{"192.0.2.12:6443": "cp-2", "[fd00::12]:6443": ""}
	for entry, want := range map[string]string{
		`"192.0.2.12:443": {drain: true}`: `Did you mean "192.0.2.12:6443"?`, "https://cp-2: {weight: 5}": `Did you mean "192.0.2.12:6443"?`,
		"fd00::12:6443: {drain: true}": `Did you mean "[fd00::12]:6443"?`, "cp-9: {drain: true}": `"cp-9" matches no server`,
		"CP-2: {drain: true}": "", "192.0.2.12: {drain: true}": "", "fd00::12: {weight: 5}": "", "cp-9: {drain: false}": "",
	} {
		p, err := Parse("version: 1\nservers:\n  " + entry)
		got := strings.Join(p.Unmatched(nodes), "\n")
		if err != nil || (got == "") != (want == "") || !strings.Contains(got, want) || p.Unmatched(nil) != nil {
			t.Errorf("%s: got %q, %v; want %q", entry, got, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(version1)
	f.Fuzz(func(t *testing.T, text string) {
		if p, err := Parse(text); err == nil {
			written, _ := p.Marshal()
			if _, err := Parse(written); err != nil {
				t.Errorf("%q was written as %q: %v", text, written, err)
			}
		}
	})
}
