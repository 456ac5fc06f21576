package readyz

import (
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/detector"
)

func TestWhatAnAnswerSays(t *testing.T) {
	for _, test := range []struct {
		status int
		body   string
		fault  detector.Fault
		detail string
	}{
		{200, "ok", detector.None, ""},
		{401, "", detector.Inconclusive, ""},
		{429, "", detector.Inconclusive, ""},
		{403, "", detector.Unready, "/readyz is forbidden, as on a server that is starting"},
		{502, "<html>", detector.Unready, "/readyz answered 502"},
		{500, "[+]etcd ok\n[-]shutdown failed: reason withheld\n", detector.Unready, "/readyz failed: shutdown"},
		{500, "[-]etcd failed\n[-]informer-sync failed\n", detector.NoStorage, "/readyz failed: etcd, informer-sync"},
		{500, "[-]etcd-override-0 failed\n", detector.NoStorage, "/readyz failed: etcd-override-0"},
	} {
		fault, detail := new(Reader).Fault(&http.Response{StatusCode: test.status, Body: io.NopCloser(strings.NewReader(test.body))})
		if fault != test.fault || detail != test.detail {
			t.Errorf("%d %q: got %s, %q", test.status, test.body, fault, detail)
		}
	}
}

func TestAClusterThatAlwaysForbidsIsNotStarting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r Reader
		answer := func(status int) detector.Fault {
			fault, _ := r.Fault(&http.Response{StatusCode: status, Body: http.NoBody})
			return fault
		}
		answer(http.StatusForbidden)
		time.Sleep(startup)
		if answer(http.StatusForbidden) != detector.Inconclusive {
			t.Error("403 still counts")
		}
		answer(http.StatusOK)
		if answer(http.StatusForbidden) != detector.Unready {
			t.Error("403 does not count after a 200")
		}
	})
}

func TestWhatEachQuestionLeavesOut(t *testing.T) {
	for path, want := range map[string]string{
		Path(detector.Live):              "etcd kms-providers kms-provider-0",
		Path(detector.Ready):             "kms-providers kms-provider-0",
		Path(detector.Ready, "shutdown"): "shutdown kms-providers kms-provider-0",
		KMSPath():                        "etcd",
	} {
		query, err := url.ParseQuery(strings.TrimPrefix(path, "/readyz?"))
		got := slices.DeleteFunc([]string{"shutdown", "etcd", "kms-providers", "kms-provider-0"}, func(check string) bool {
			return !slices.Contains(query["exclude"], check)
		})
		if err != nil || strings.Join(got, " ") != want {
			t.Errorf("%s leaves out %q (%v), want %q", path, got, err, want)
		}
	}
}

func TestFailsKMS(t *testing.T) {
	for body, want := range map[string]bool{
		"[+]ping ok\n[-]kms-provider-0 failed: reason withheld\n":    true,
		"[-]kms-providers failed: reason withheld\n":                 true,
		"[+]kms-providers ok\n[-]shutdown failed: reason withheld\n": false,
	} {
		if FailsKMS([]byte(body)) != want {
			t.Errorf("%q: want %v", body, want)
		}
	}
}
