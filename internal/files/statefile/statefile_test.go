package statefile

import (
	_ "embed"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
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

func TestAFailedSaveIsRetriedAndLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		state, _, _ := Parse([]byte(version1), "prod")
		folder := filepath.Join(t.TempDir(), "apilb")
		var logged atomic.Int32
		store := New(filepath.Join(folder, "state.json"), "prod", funcr.New(func(_, _ string) { logged.Add(1) }, funcr.Options{}))
		go store.Run(t.Context())
		for i, policy := range []string{"first outage", "second outage"} {
			// A file in the folder's place stops even root.
			if err := errors.Join(os.RemoveAll(folder), os.WriteFile(folder, nil, 0o600)); err != nil {
				t.Fatal(err)
			}
			state.Policy = policy
			store.Save(state)
			time.Sleep(10 * time.Minute)
			synctest.Wait()
			if err := os.Remove(folder); err != nil {
				t.Fatal(err)
			}
			time.Sleep(10 * time.Second)
			synctest.Wait()
			if got := store.Load().Policy; got != policy || int(logged.Load()) != i+1 {
				t.Errorf("%s: saved %q, with %d lines logged", policy, got, logged.Load())
			}
		}
	})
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
