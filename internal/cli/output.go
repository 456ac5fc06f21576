package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"

	"github.com/apilb/apilb/internal/files/textfile"
)

// parseOutput reads -o, whose first choice is the default.
func parseOutput(text string, choices ...string) (string, error) {
	for _, choice := range choices {
		if text == "" || strings.EqualFold(text, choice) {
			return choice, nil
		}
	}
	return "", fmt.Errorf("--output: unknown format %q: choose one of %s", text, strings.Join(choices, ", "))
}

// printDocument prints JSON text as "json" or "yaml".
func printDocument(out io.Writer, text []byte, format string) (err error) {
	var indented bytes.Buffer
	if format == "yaml" {
		text, err = textfile.JSONToYAML(text)
	} else if err = json.Indent(&indented, textfile.EscapeJSON(text), "", "  "); err == nil {
		text = append(indented.Bytes(), '\n')
	}
	if err == nil {
		_, err = out.Write(text)
	}
	return err
}

// printable quotes a peer's text if it could move the cursor or fake a line.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}
