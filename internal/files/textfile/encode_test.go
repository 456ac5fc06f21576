package textfile

import (
	"bytes"
	"encoding/json"
	"testing"
	"unicode"

	"sigs.k8s.io/yaml"
)

func TestAnyTextSurvivesAsJSONAndYAML(t *testing.T) {
	for _, id := range []string{"a\x7fb", "\x1b[2J", "\u009b2J", "a \u0085 b", "a\u2028b", "\ufeff\ufffe\uffff", "\u202eé😀\U0010ffff", `\` + "\x7f"} {
		text, _ := json.Marshal(map[string]string{"id": id})
		converted, err := JSONToYAML(text)
		if err != nil {
			t.Errorf("%q: %v", id, err)
		}
		for _, printed := range [][]byte{converted, EscapeJSON(text)} {
			var got map[string]string
			if err := yaml.Unmarshal(printed, &got); err != nil || got["id"] != id || bytes.ContainsFunc(printed, func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) {
				t.Errorf("%q was printed as %q, and read back as %q, %v", id, printed, got, err)
			}
		}
	}
}
