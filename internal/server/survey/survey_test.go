package survey

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/server/health"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// server is an apiserver's answers. The zero value is like the others.
type server struct {
	version, keys, readLevel string
	// apis are the paths in its index, beside the core group's.
	apis               string
	rejects, hidesKeys bool
}

func (s server) get(path string) reply {
	switch {
	case s.rejects:
		return reply{status: http.StatusUnauthorized}
	case path == "/version":
		return reply{status: http.StatusOK, body: []byte(cmp.Or(s.version, `{"gitVersion":"v1.34.3","minor":"34+","emulationMajor":"1","emulationMinor":"34"}`))}
	case path == keysPath && s.hidesKeys:
		return reply{status: http.StatusForbidden}
	case path == keysPath:
		return reply{status: http.StatusOK, body: []byte(cmp.Or(s.keys, `{"keys":[{"kid":"a"},{"kid":"b"}]}`))}
	case path == startedPath:
		return reply{status: http.StatusOK, started: "1700000000"}
	case path == apisPath:
		index := `{"paths":{"version":{},"api":{},"apis/batch":{},"openid/v1/jwks":{},"api/v1":{"serverRelativeURL":"/openapi/v3/api/v1"}`
		for path := range strings.FieldsSeq(cmp.Or(s.apis, "batch/v1")) {
			index += `,"apis/` + path + `":{}`
		}
		return reply{status: http.StatusOK, body: []byte(index + "}}")}
	case path == health.ReadPath:
		return reply{status: http.StatusOK, priorityLevel: cmp.Or(s.readLevel, "exempt")}
	}
	return reply{status: http.StatusOK, priorityLevel: "exempt"}
}

func surveyOf(servers ...server) Survey {
	s := Survey{map[string]facts{}}
	for i, one := range servers {
		s.byAddress[fmt.Sprint(i)] = ask(one.get)
	}
	return s
}

func TestWhoIsNamed(t *testing.T) {
	old, rejects := server{version: `{"gitVersion":"v1.33.4"}`}, server{rejects: true}
	for _, test := range []struct {
		servers []server
		want    []string
	}{
		{[]server{{}, {}, {}}, nil},
		{[]server{{}, {}, old}, []string{"2 runs v1.33.4, against v1.34.3 on 2 of 3"}},
		{[]server{{}, old, old}, []string{"0 runs v1.34.3, against v1.33.4 on 2 of 3"}},
		{[]server{{}, old}, []string{"0 runs v1.34.3, against v1.33.4 on 1 of 2", "1 runs v1.33.4, against v1.34.3 on 1 of 2"}},
		{
			[]server{{}, {}, {version: `{"gitVersion":"v1.34.3","minor":"34","emulationMajor":"1","emulationMinor":"33"}`}},
			[]string{"2 runs v1.34.3 as 1.33, against v1.34.3 on 2 of 3"},
		},
		{[]server{{}, {version: "<html>"}}, nil},
		{[]server{{}, {}, rejects}, []string{"2 rejects the test's credentials, accepted by 2 of 3"}},
		{[]server{{}, rejects, rejects}, []string{"1 rejects the test's credentials, accepted by 1 of 3", "2 rejects the test's credentials, accepted by 1 of 3"}},
		{[]server{rejects, rejects}, nil},
		{[]server{{}, {}, {keys: `{"keys":[{"kid":"a"}]}`}}, []string{"2 has other ServiceAccount keys than 2 of 3"}},
		{[]server{{}, {keys: `{"keys":[{"kid":"b"},{"kid":"a"},{"kid":"b"}]}`}, {hidesKeys: true}}, nil},
		{[]server{{}, {}, {apis: "batch/v2 apiextensions.k8s.io/v1"}}, []string{"2 does not serve batch/v1 and serves apiextensions.k8s.io/v1, batch/v2, unlike 2 of 3"}},
		{[]server{{}, {}, {apis: "batch/v1 example.com/v1 metrics.k8s.io/v1beta1 gateway.networking.k8s.io/v1"}}, nil},
	} {
		s := surveyOf(test.servers...)
		var got []string
		for i := range test.servers {
			for _, d := range s.Differences(fmt.Sprint(i), "the test") {
				got = append(got, fmt.Sprint(i, " ", d.GetDetail()))
			}
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%+v gave:\n%s", test.servers, strings.Join(got, "\n"))
		}
	}
}

func TestWhatWasNotToldProvesNothing(t *testing.T) {
	const keys, credentials = apilbv1.DifferenceKind_DIFFERENCE_KIND_SERVICE_ACCOUNT_KEYS, apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS
	rejected := surveyOf(server{rejects: true}, server{rejects: true})
	if !surveyOf(server{}, server{}).Complete(keys) || surveyOf(server{}).Complete(keys) || surveyOf(server{}, server{}, server{hidesKeys: true}).Complete(keys) {
		t.Error("keys are compared only if there are several servers, and all show them")
	}
	if rejected.Complete(credentials) || rejected.ProbeExempt() != nil {
		t.Error("servers that all reject the caller have told nothing")
	}
}

func TestOneQueueIsEnoughToDelayTheProbe(t *testing.T) {
	if !*surveyOf(server{}, server{rejects: true}).ProbeExempt() || *surveyOf(server{}, server{readLevel: "workload-low"}).ProbeExempt() {
		t.Error("the probe is exempt if, and only if, it has the priority level of /readyz wherever it is let in")
	}
}

func TestDescribe(t *testing.T) {
	got := &apilbv1.ServerStatus{Address: "0"}
	surveyOf(server{}).Describe(got)
	if got.GetStarted().GetSeconds() != 1700000000 || !slices.Equal(got.GetServiceAccountKeys(), []string{"a", "b"}) || !slices.Equal(got.GetApiVersions(), []string{"batch/v1", "v1"}) {
		t.Errorf("got %v", got)
	}
}

func TestAStartTimeVouchesForEveryAnswer(t *testing.T) {
	for _, test := range []struct {
		starts      []string
		told, dated bool
	}{
		{[]string{"100", "100"}, true, true},
		{[]string{"100", "105"}, false, false},
		{[]string{"", "105"}, true, false},
		{[]string{"100", ""}, true, false},
		{[]string{"soon", "soon"}, true, false},
	} {
		next := test.starts
		f := ask(func(path string) reply {
			r := server{}.get(path)
			if path == startedPath {
				r.started, next = next[0], next[1:]
			}
			return r
		})
		if (f.version != "") != test.told || f.started.IsZero() == test.dated {
			t.Errorf("the start times %q gave %+v", test.starts, f)
		}
	}
}

func TestAServerThatLeftIsNotDescribedByAnOlderSurvey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewSurveyor(nil)
		s.take = func(context.Context, []string) Survey {
			time.Sleep(time.Second)
			return surveyOf(server{}, server{})
		}
		ctx, stop := context.WithCancel(t.Context())
		go s.Run(ctx)
		expect := func(after time.Duration, when string, known bool) {
			time.Sleep(after)
			synctest.Wait()
			if latest := s.Latest(); latest.Version("0") == "" || (latest.Version("1") != "") != known {
				t.Errorf("%s: got %+v", when, latest)
			}
		}
		s.Set([]string{"0", "1"})
		expect(time.Second+interval, "as the second survey begins", true)
		s.Set([]string{"0"})
		s.Set([]string{"0", "1"})
		expect(0, "once it has left and returned", false)
		expect(time.Second, "after a survey that began before it left", false)
		expect(time.Second, "after the next", true)
		stop()
		time.Sleep(time.Second)
	})
}
