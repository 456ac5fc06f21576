package textfile

import (
	"fmt"
	"unicode"
	"unicode/utf8"

	"sigs.k8s.io/yaml"
)

// EscapeJSON returns JSON text that means the same, with escapes for the control
// characters that JSON lets stand: a terminal obeys them, and YAML refuses or folds them.
func EscapeJSON(text []byte) []byte {
	escaped := make([]byte, 0, len(text))
	for _, r := range string(text) {
		if r >= unicode.MaxASCII && r <= 0xffff && !unicode.IsPrint(r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, r)
		} else {
			escaped = utf8.AppendRune(escaped, r)
		}
	}
	return escaped
}

// JSONToYAML converts JSON text, whatever its strings hold.
func JSONToYAML(text []byte) ([]byte, error) { return yaml.JSONToYAML(EscapeJSON(text)) }
