package statefile

import (
	_ "embed"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"

	"github.com/apilb/apilb/pkg/balancer"
)

// version1 must open in every later release.
//
//go:embed testdata/version1.json
var version1 string

func TestFormat(t *testing.T) {
	state, saved, err := Parse([]byte(version1), "prod")
	if got := string(Marshal(state, "prod", saved)); err != nil || got != version1 {
		t.Errorf("got %v and\n%s", err, got)
	}
}

func TestABadFileIsReportedAndNeverStopsAStart(t *testing.T) {
	current := strings.Replace(version1, "2020-01-02T03:04:05Z", time.Now().Format(time.RFC3339), 1)
	for _, test := range []struct {
		text, report string
		members      int
		health       balancer.Health
	}{
		{current, "", 1, balancer.Draining},
		{version1, "stale", 1, balancer.Standby},
		{current[:90], "torn", 0, 0},
		{strings.Replace(current, `"version": 1`, `"version": 2`, 1), "has version 2", 0, 0},
		{strings.Replace(current, "prod", "staging", 1), "staging", 0, 0},
	} {
		path, logged := filepath.Join(t.TempDir(), "state.json"), ""
		if err := os.WriteFile(path, []byte(test.text), 0o600); err != nil {
			t.Fatal(err)
		}
		members := New(path, "prod", funcr.New(func(_, line string) { logged = line }, funcr.Options{})).Load().Snapshot.Members
		if len(members) != test.members || len(members) > 0 && members[0].Health != test.health || (logged == "") != (test.report == "") || !strings.Contains(logged, test.report) {
			t.Errorf("%s: got %+v, and the log %q", test.report, members, logged)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(version1))
	f.Fuzz(func(t *testing.T, text []byte) {
		if state, _, err := Parse(text, "prod"); err == nil {
			if _, _, err := Parse(Marshal(state, "prod", time.Now()), "prod"); err != nil {
				t.Errorf("%q does not open once saved: %v", text, err)
			}
		}
	})
}
