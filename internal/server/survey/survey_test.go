package survey

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/apilb/apilb/internal/server/health"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// server is an apiserver's answers. The zero value is like the others.
type server struct {
	version, keys, readLevel string
	rejects, hidesKeys       bool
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
