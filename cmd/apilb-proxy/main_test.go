package main

import (
	"fmt"
	"io"
	"strings"
	"testing"
)

func TestWhatTheCommandLineSaysWithoutServing(t *testing.T) {
	for line, want := range map[string]string{
		"--help":                  "--pod-listen address",
		"--version":               "apilb-proxy version ",
		"proxy":                   `unexpected argument "proxy"`,
		"--kubeconfig=x":          "unknown flag: --kubeconfig; see apilb-proxy --help",
		"--identity=x":            "add --serving-dir",
		"--pod-max-connections=0": "at least 1",
		"--max-callers=0":         "at least 1",
	} {
		var out strings.Builder
		err := run(t.Context(), strings.Fields(line), &out, io.Discard)
		if got := fmt.Sprint(out.String(), err); !strings.Contains(got, want) || (err == nil) != (out.Len() > 0) {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}
