package cli

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/apilb/apilb/internal/testutil/testpki"
)

const podManifest = "# A pod.\napiVersion: v1\nkind: Pod\nmetadata:\n  name: p\nspec:\n  containers:\n  - name: app\n"

// injector returns a way to run apilb inject, whose CA's file also holds the key.
func injector(t *testing.T) func(stdin io.Reader, args ...string) (string, error) {
	ca := testpki.NewCA("xds")
	caFile := writeTemp(t, string(slices.Concat(ca.Key, ca.Cert)))
	return func(stdin io.Reader, args ...string) (string, error) {
		var out strings.Builder
		cmd := NewCommand()
		cmd.SetIn(stdin)
		cmd.SetOut(&out)
		cmd.SetArgs(append([]string{"inject", "--image", "apilb:1", "--xds-ca-file", caFile}, args...))
		err := cmd.Execute()
		return out.String(), err
	}
}

func writeTemp(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestInjectReadsFilesAsPeopleSaveThem(t *testing.T) {
	inject := injector(t)
	want, err := inject(nil, writeTemp(t, podManifest))
	if err != nil || !strings.Contains(want, "BEGIN CERTIFICATE") || strings.Contains(want, "PRIVATE KEY") {
		t.Fatalf("got %v and\n%s", err, want)
	}
	windows := "\ufeff" + strings.ReplaceAll(podManifest, "\n", "\r\n")
	var wide []byte
	for _, unit := range utf16.Encode([]rune(windows)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, text := range []string{windows, string(wide)} {
		if got, err := inject(strings.NewReader(text), "-", writeTemp(t, text)); got != want+"---\n"+want {
			t.Errorf("%q gave %v and\n%s", text, err, got)
		}
	}
	if got, err := inject(strings.NewReader(want), "--undo"); got != podManifest {
		t.Errorf("undoing gave %v and\n%s", err, got)
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestInjectPrintsNothingAfterAnError(t *testing.T) {
	inject, good := injector(t), writeTemp(t, podManifest)
	for _, test := range []struct {
		stdin      io.Reader
		args, want string
	}{
		{strings.NewReader("a: b"), good + " -", "standard input: document 1 at line 1"},
		{endless{}, good + " -", "standard input is larger than the limit of 16384 KiB"},
		{strings.NewReader("---\n"), "", "holds no manifest"},
		{nil, good + " /no/such.yaml", "/no/such.yaml"},
		{nil, good + " --image=", "--image"},
		{nil, good + " --xds-ca-file=", "--xds-ca-file: name the CA"},
		{nil, good + " --xds-ca-file=" + good, "--xds-ca-file: " + good},
		{nil, good + " --xds-server=$(HOME):1", "--xds-server"},
		{nil, good + " --xds-server-name=$(HOME)", "--xds-server-name"},
		{nil, good + " --apiserver-endpoints=a:1/$(HOME)", "--apiserver-endpoints"},
		{nil, good + " --requests=mem=1", "choose cpu, memory"},
		{nil, good + " --limits=memory=1GB", "not a quantity"},
		{nil, good + " --limits=memory=1Mi", "less than the request of 32Mi"},
	} {
		if out, err := inject(test.stdin, strings.Fields(test.args)...); out != "" || err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %q and %v, want %q", test.args, out, err, test.want)
		}
	}
}
