package logging

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"
)

func TestFlagsSetTheLogOfClientGoToo(t *testing.T) {
	t.Cleanup(klog.ClearLogger)
	for args, want := range map[string]struct {
		lines int
		text  string
	}{
		"":                      {1, "\tinfo\thello"},
		"--logging-format JSON": {1, `"msg":"hello"`},
		"-v 2":                  {3, "hello"},
		"-v -1":                 {1, "hello"},
		// Higher levels would log tokens.
		"-v 9":                 {7, "hello"},
		"--logging-format xml": {0, "choose text or json"},
	} {
		var options Options
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		options.AddFlags(flags)
		if err := flags.Parse(strings.Fields(args)); err != nil {
			t.Fatal(err)
		}
		var out strings.Builder
		if _, err := options.New(&out); err != nil {
			out.WriteString(err.Error())
		}
		for level := range 10 {
			klog.Background().V(level).Info("hello")
		}
		if got := out.String(); strings.Count(got, "\n") != want.lines || !strings.Contains(got, want.text) {
			t.Errorf("%q: got %q", args, got)
		}
	}
}
