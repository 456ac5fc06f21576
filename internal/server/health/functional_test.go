package health

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

var (
	fails   = Result{Failure: "fails"}
	hangs   = Result{Failure: "hangs"}
	refused = Result{Failure: "refused", Certain: true}
	expired = Result{Failure: "expired", Certain: true, Untrusted: true}
)

// fleet runs a prober on synctest's clock. Its servers are named by one letter, and its checks are "basic", "tls", "x" and "y".
type fleet struct {
	*Prober
	names []string

	mu      sync.Mutex
	results map[string]Result
	runs    map[string]int
}

func withFleet(t *testing.T, letters string, test func(*testing.T, *fleet)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := &fleet{names: strings.Split(letters, ""), results: map[string]Result{}, runs: map[string]int{}}
		f.Prober = NewProber([]Check{f.check("basic")})
		tls := f.check("tls")
		tls.Kind = apilbv1.ProblemKind_PROBLEM_KIND_HANDSHAKE
		f.SetFunctional([]Check{tls, f.check("x"), f.check("y")})
		f.Set(t.Context(), f.names)
		t.Cleanup(f.Wait)
		f.run(10 * time.Second)
		test(t, f)
	})
}

func (f *fleet) check(name string) Check {
	return Check{Name: name, Late: "late", Run: func(ctx context.Context, server string) Result {
		f.mu.Lock()
		result := f.results[server+name]
		f.runs[server+name]++
		f.mu.Unlock()
		if result == hangs {
			<-ctx.Done()
		}
		time.Sleep(time.Millisecond)
		return result
	}}
}

func (f *fleet) set(servers, check string, result Result) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, server := range servers {
		f.results[string(server)+check] = result
	}
}

// run returns the servers that were published as other than healthy during the time, and those that are at its end.
func (f *fleet) run(d time.Duration) (ever, last string) {
	for end := time.Now().Add(d); time.Now().Before(end); {
		time.Sleep(Tick)
		verdicts := f.Verdicts()
		last = ""
		for _, name := range f.names {
			if verdicts[name].Published != balancer.Healthy {
				last += name
				if !strings.Contains(ever, name) {
					ever += name
				}
			}
		}
	}
	return ever, last
}

func (f *fleet) problems() (text string) {
	verdicts := f.Verdicts()
	for _, name := range f.names {
		for _, p := range verdicts[name].Problems {
			text += fmt.Sprint(name, " ", p.Detail, map[bool]string{true: " shared"}[p.Shared], "; ")
		}
	}
	return text
}

// eachPhase starts a test at several moments between two rounds.
func eachPhase(t *testing.T, test func(*testing.T, *fleet)) {
	t.Helper()
	for phase := Tick; phase <= FunctionalInterval; phase += 3 * Tick {
		withFleet(t, "abc", func(t *testing.T, f *fleet) {
			f.run(phase)
			test(t, f)
		})
	}
}

func TestAFailureOfItsOwnTakesAServerOutInAboutFourSeconds(t *testing.T) {
	for result, detail := range map[Result]string{fails: "fails", hangs: "late"} {
		eachPhase(t, func(t *testing.T, f *fleet) {
			f.set("b", "x", result)
			_, out := f.run(4*time.Second + 2*Tick)
			if v := f.Verdicts()["b"]; out != "b" || v.Published != balancer.Degraded || v.Reason != detail || f.problems() != "b "+detail+"; " {
				t.Errorf("%q are out, and b is %+v", out, v)
			}
			f.set("b", "x", Result{})
			if _, out := f.run(5 * time.Second); out != "" || f.problems() != "" {
				t.Errorf("%q stay out, with %s", out, f.problems())
			}
		})
	}
}

func TestAFaultThatComesAndGoesUnevenlyMovesNothing(t *testing.T) {
	for _, result := range []Result{fails, hangs} {
		eachPhase(t, func(t *testing.T, f *fleet) {
			for _, step := range []struct {
				server string
				result Result
				then   time.Duration
			}{
				{"a", result, 2900 * time.Millisecond},
				{"b", result, 10 * time.Second},
				{"c", result, 10 * time.Second},
				{"a", Result{}, 10 * time.Second},
				{"b", Result{}, 2 * time.Second},
				{"c", Result{}, 10 * time.Second},
			} {
				f.set(step.server, "x", step.result)
				if ever, _ := f.run(step.then); ever != "" {
					t.Fatalf("after %+v, %q went out", step, ever)
				}
			}
		})
	}
}

func TestWhoIsTakenOut(t *testing.T) {
	type fault struct {
		servers, check string
		result         Result
	}
	for name, test := range map[string]struct {
		servers string
		// Each lasts from ten seconds after the one before.
		faults        []fault
		out, problems string
	}{
		"all fail":                     {"abc", []fault{{"abc", "x", fails}}, "", "a fails shared; b fails shared; c fails shared; "},
		"two fail alike":               {"abc", []fault{{"ab", "x", fails}}, "", "a fails; b fails; "},
		"another fails alike later":    {"abc", []fault{{"a", "x", fails}, {"b", "x", fails}}, "", "a fails; b fails; "},
		"the others get over it":       {"abc", []fault{{"abc", "x", fails}, {"ab", "x", Result{}}}, "c", "c fails; "},
		"two of three, each its own":   {"abc", []fault{{"b", "x", fails}, {"a", "y", fails}}, "b", "a fails; b fails; "},
		"two of five, each its own":    {"abcde", []fault{{"b", "x", fails}, {"a", "y", fails}}, "ab", "a fails; b fails; "},
		"its own beside a shared one":  {"abc", []fault{{"abc", "x", hangs}, {"b", "y", fails}}, "b", "a late shared; b late shared; b fails; c late shared; "},
		"one of two":                   {"ab", []fault{{"a", "x", fails}}, "", "a fails; "},
		"an advisory failure":          {"abc", []fault{{"a", "x", Result{Failure: "denied", Advisory: true}}}, "", "a denied; "},
		"no other can tell":            {"abc", []fault{{"bc", "x", Result{Inconclusive: true}}, {"a", "x", fails}}, "", "a fails shared; "},
		"one other can tell":           {"abc", []fault{{"b", "x", Result{Inconclusive: true}}, {"a", "x", fails}}, "a", "a fails; "},
		"a dead one fails everything":  {"abc", []fault{{"b", "basic", refused}, {"b", "tls", refused}, {"b", "x", fails}, {"a", "x", fails}}, "ab", "a fails; "},
		"the others die":               {"abc", []fault{{"a", "x", fails}, {"bc", "basic", refused}}, "bc", "a fails shared; "},
		"a restart does not mend it":   {"abc", []fault{{"a", "x", fails}, {"a", "basic", refused}, {"a", "basic", Result{}}}, "a", "a fails; "},
		"one certificate, and no link": {"abc", []fault{{"a", "tls", expired}, {"a", "basic", expired}}, "a", "a expired; "},
		"all certificates, one link":   {"abc", []fault{{"abc", "tls", expired}, {"a", "basic", expired}}, "", "a expired shared; b expired shared; c expired shared; "},
	} {
		withFleet(t, test.servers, func(t *testing.T, f *fleet) {
			var out string
			for _, fault := range test.faults {
				f.set(fault.servers, fault.check, fault.result)
				_, out = f.run(10 * time.Second)
			}
			if out != test.out || f.problems() != test.problems {
				t.Errorf("%s: %q are out with %q, want %q with %q", name, out, f.problems(), test.out, test.problems)
			}
		})
	}
}

func TestAStallOfAllIsNoProblem(t *testing.T) {
	eachPhase(t, func(t *testing.T, f *fleet) {
		for _, result := range []Result{hangs, {}} {
			for _, check := range []string{"basic", "tls", "x"} {
				f.set("abc", check, result)
			}
			for range 10 * time.Second / Tick {
				f.run(Tick)
				if f.problems() != "" {
					t.Fatalf("with %+v, got %s", result, f.problems())
				}
			}
		}
	})
}

func TestAnotherServersAccidentsDoNotBringOneBack(t *testing.T) {
	withFleet(t, "abc", func(t *testing.T, f *fleet) {
		f.set("a", "x", fails)
		// Between two rounds, each change below meets exactly one.
		f.run(5*time.Second + FunctionalInterval/2)
		since := f.Verdicts()["a"].Since
		for range 10 {
			f.set("b", "x", fails)
			f.run(FunctionalInterval)
			f.set("b", "x", Result{})
			f.run(FunctionalInterval)
		}
		if v := f.Verdicts()["a"]; v.Health != balancer.Degraded || !v.Since.Equal(since) {
			t.Errorf("got %+v", v)
		}
	})
}

func TestAServerReturnsWhenItsCheckIsRemoved(t *testing.T) {
	withFleet(t, "abc", func(t *testing.T, f *fleet) {
		f.set("a", "x", fails)
		_, before := f.run(5 * time.Second)
		f.SetFunctional(nil)
		if _, after := f.run(2 * time.Second); before != "a" || after != "" || f.problems() != "" {
			t.Errorf("%q were out, and %q are", before, after)
		}
	})
}

func TestALagIsWaitedOut(t *testing.T) {
	withFleet(t, "abc", func(t *testing.T, f *fleet) {
		check := f.check("x")
		check.Every, check.Lag = 10*time.Second, 20*time.Second
		f.SetFunctional([]Check{check})
		f.run(9 * time.Second)
		f.set("a", "x", fails)
		early, _ := f.run(20 * time.Second)
		if _, late := f.run(15 * time.Second); early != "" || late != "a" {
			t.Errorf("%q went out early, and %q in the end", early, late)
		}
	})
}

func TestChecksThatTakeTurnsCostLittleAndStillFindABrokenNetwork(t *testing.T) {
	withFleet(t, "abc", func(t *testing.T, f *fleet) {
		var many []Check
		for i := range 50 {
			many = append(many, f.check(fmt.Sprint("api", i)))
			many[i].Every = 10 * time.Second
		}
		f.SetFunctional(many)
		perSecond := func() (runs int) {
			f.run(30 * time.Second)
			f.mu.Lock()
			clear(f.runs)
			f.mu.Unlock()
			f.run(100 * time.Second)
			f.mu.Lock()
			defer f.mu.Unlock()
			for _, check := range many {
				runs += f.runs["b"+check.Name]
			}
			return runs / 100
		}
		calm := perSecond()
		for _, check := range many {
			f.set("a", check.Name, fails)
		}
		if _, out := f.run(4*time.Second + 2*Tick); out != "a" {
			t.Errorf("%q are out", out)
		}
		if broken := perSecond(); calm > 5 || broken > 5 {
			t.Errorf("a server gets %d requests a second, and %d while another is broken", calm, broken)
		}
	})
}
