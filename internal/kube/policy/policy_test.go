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
		`add the line "version: 1"`: "affinity: none",
		"reads version 1":           "version: 2",
		`unknown field "drian"`:     "version: 1\nservers: {a: {drian: true}}",
		"drain it":                  "version: 1\nservers: {a: {weight: 0}}",
		"must be a whole number":    "version: 1\nservers: {a: {weight: 1.5}}",
		"listed twice":              "version: 1\nservers: {a: {}, A: {}}",
		"larger than the limit":     strings.Repeat("#", maxText+1),
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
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
