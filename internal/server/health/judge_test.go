package health

import (
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// world probes three servers in simulated time. A server answers after its delay.
type world struct {
	*Judge
	now     time.Time
	delay   map[string]time.Duration
	result  map[string]Result
	sent    map[string]time.Time
	open    map[string]bool
	changes int
}

func newWorld(timed bool) *world {
	w := &world{
		Judge: NewJudge([]Check{{Name: "a read", Timed: timed}}), now: time.Unix(1e9, 0),
		delay: map[string]time.Duration{"a": 0, "b": 0, "c": 0}, result: map[string]Result{}, sent: map[string]time.Time{}, open: map[string]bool{},
	}
	for name := range w.delay {
		w.Add(name)
	}
	w.run(5 * time.Second)
	w.changes = 0
	return w
}

// run returns the worst verdict on "a" during the time, and the last.
func (w *world) run(d time.Duration) (worst, last balancer.Health) {
	last = w.members["a"].Published
	for end := w.now.Add(d); w.now.Before(end); w.now = w.now.Add(10 * time.Millisecond) {
		for name, delay := range w.delay {
			switch age := w.now.Sub(w.sent[name]); {
			case w.open[name] && age >= delay:
				w.Answered(name, 0, w.result[name], w.now)
				w.open[name] = false
			case w.open[name] && age >= timeout:
				w.Answered(name, 0, Result{Failure: "not answered"}, w.now)
				w.open[name] = false
			case !w.open[name] && age >= Interval:
				w.Sent(name, 0, w.now)
				w.sent[name], w.open[name] = w.now, true
			}
		}
		was := last
		last = w.Verdicts(w.now)["a"].Published
		if last != was {
			w.changes++
		}
		worst = max(worst, last)
	}
	return worst, last
}

func TestVerdicts(t *testing.T) {
	for name, test := range map[string]struct {
		fault func(*world)
		lasts time.Duration
		want  balancer.Health
	}{
		"refused":          {func(w *world) { w.result["a"] = Result{Failure: "refused", Certain: true} }, 2*Interval + 20*time.Millisecond, balancer.Unhealthy},
		"one error":        {func(w *world) { w.result["a"] = Result{Failure: "reset"} }, Interval, balancer.Healthy},
		"errors that last": {func(w *world) { w.result["a"] = Result{Failure: "reset"} }, time.Second, balancer.Unhealthy},
		"hung":             {func(w *world) { w.delay["a"] = time.Hour }, time.Second, balancer.Unhealthy},
		"a short pause":    {func(w *world) { w.delay["a"] = time.Hour }, 650 * time.Millisecond, balancer.Healthy},
		"slow":             {func(w *world) { w.delay["a"] = 300 * time.Millisecond }, 3 * time.Second, balancer.Degraded},
		"all slow": {func(w *world) {
			w.delay = map[string]time.Duration{"a": time.Second, "b": time.Second, "c": time.Second}
		}, 20 * time.Second, balancer.Healthy},
		"busy with the clients of one that died": {func(w *world) {
			w.result["b"] = Result{Failure: "refused", Certain: true}
			w.run(500 * time.Millisecond)
			w.delay["a"] = 1500 * time.Millisecond
		}, 2400 * time.Millisecond, balancer.Healthy},
		"slow with the clients of one that was withdrawn": {func(w *world) {
			w.Remove("b")
			w.delay["a"] = 300 * time.Millisecond
		}, 2500 * time.Millisecond, balancer.Healthy},
		"hung after another died": {func(w *world) {
			w.result["b"] = Result{Failure: "refused", Certain: true}
			w.run(500 * time.Millisecond)
			w.delay["a"] = time.Hour
		}, 3 * time.Second, balancer.Unhealthy},
		"the latest of a busy cluster": {func(w *world) {
			w.delay = map[string]time.Duration{"a": 1500 * time.Millisecond, "b": 200 * time.Millisecond, "c": 300 * time.Millisecond}
		}, 2 * time.Second, balancer.Healthy},
		"hung in a busy cluster": {func(w *world) {
			w.delay = map[string]time.Duration{"a": time.Hour, "b": 400 * time.Millisecond, "c": 400 * time.Millisecond}
		}, 3 * time.Second, balancer.Unhealthy},
		"hung beside a late one":     {func(w *world) { w.delay["a"], w.delay["b"] = time.Hour, 400*time.Millisecond }, time.Second, balancer.Unhealthy},
		"hung together with another": {func(w *world) { w.delay["a"], w.delay["b"] = time.Hour, time.Hour }, time.Second, balancer.Unhealthy},
		"the prober pauses": {func(w *world) {
			w.delay["a"] = time.Hour
			w.run(300 * time.Millisecond)
			w.now = w.now.Add(10 * time.Second)
		}, 250 * time.Millisecond, balancer.Healthy},
		"all refuse": {func(w *world) {
			for name := range w.delay {
				w.result[name] = Result{Failure: "refused", Certain: true}
			}
		}, time.Minute, balancer.Healthy},
	} {
		w := newWorld(strings.Contains(name, "slow"))
		test.fault(w)
		if worst, _ := w.run(test.lasts); worst != test.want {
			t.Errorf("%s: got %s, want %s", name, worst, test.want)
		}
	}
}

func TestAnUnevenRecoveryFromAStallOfAllMovesNobody(t *testing.T) {
	w := newWorld(false)
	stall := func(lasts time.Duration) balancer.Health {
		w.delay = map[string]time.Duration{"a": time.Hour, "b": time.Hour, "c": time.Hour}
		during, _ := w.run(lasts)
		w.delay["b"] = 0
		after, _ := w.run(1500 * time.Millisecond)
		return max(during, after)
	}
	for _, lasts := range []time.Duration{time.Second, 4 * time.Second, 10 * time.Second, 10 * time.Second} {
		worst := stall(lasts)
		w.delay["a"], w.delay["c"] = 0, 0
		if later, _ := w.run(5 * time.Second); max(worst, later) != balancer.Healthy {
			t.Errorf("after a stall of %v: %s, and then %s", lasts, worst, later)
		}
	}
	stall(10 * time.Second)
	if _, last := w.run(time.Second); last != balancer.Unhealthy {
		t.Errorf("a server that did not follow the others out of a stall is %s", last)
	}
	w.delay["b"] = time.Hour
	if _, last := w.run(10 * time.Second); last != balancer.Unhealthy {
		t.Errorf("a later stall made a server that was already down %s", last)
	}
	if v := w.Verdicts(w.now)["b"]; v.Health != balancer.Unhealthy || v.Published != balancer.Healthy {
		t.Errorf("an operator must see a stall of all, and clients must not: got %+v", v)
	}
	w.delay = map[string]time.Duration{"a": 0, "b": 0, "c": 0}
	if _, last := w.run(1500 * time.Millisecond); last != balancer.Healthy {
		t.Errorf("the stalls were held against it: it is %s", last)
	}
}

func TestAProberThatKeepsPausingStillFindsASilentServer(t *testing.T) {
	w := newWorld(false)
	w.delay["a"] = time.Hour
	var last balancer.Health
	for range 3 {
		_, last = w.run(450 * time.Millisecond)
		w.now = w.now.Add(260 * time.Millisecond)
	}
	if last != balancer.Unhealthy {
		t.Errorf("it is %s", last)
	}
}

func TestASlowServerChangesOnce(t *testing.T) {
	for _, delay := range []int{200, 300, 700, 900, 1500, 2500} {
		w := newWorld(true)
		w.delay["a"] = time.Duration(delay) * time.Millisecond
		if _, last := w.run(time.Minute); last != balancer.Degraded || w.changes != 1 {
			t.Errorf("at %d ms it is %s, after %d changes", delay, last, w.changes)
		}
		w.delay["a"] = 0
		if _, last := w.run(5 * time.Second); last != balancer.Healthy {
			t.Errorf("after %d ms it stays %s", delay, last)
		}
	}
}

// A hung etcd leader stalls every member's reads, and is alone in not answering Status.
func TestAStallSparesOnlyWhatTheOthersShare(t *testing.T) {
	j, now := NewJudge([]Check{{Name: "Status"}, {Name: "a read"}}), time.Unix(1e9, 0)
	j.Add("leader")
	j.Add("follower")
	for step := range 30 {
		now = now.Add(100 * time.Millisecond)
		for _, name := range []string{"leader", "follower"} {
			for check := range 2 {
				answers := step < 10 || name == "follower" && check == 0
				if answers || step == 10 {
					j.Sent(name, check, now)
				}
				if answers {
					j.Answered(name, check, Result{}, now)
				}
			}
		}
		j.Verdicts(now)
	}
	if v := j.Verdicts(now); v["leader"].Published != balancer.Unhealthy || v["follower"].Published != balancer.Healthy {
		t.Errorf("got %+v", v)
	}
}

func TestAFlappingServerStaysOutLonger(t *testing.T) {
	w := newWorld(false)
	for i, rise := range []time.Duration{time.Second, 4 * time.Second, 16 * time.Second, time.Minute} {
		w.result["a"] = Result{Failure: "refused", Certain: true}
		w.run(time.Second)
		w.result["a"] = Result{}
		_, early := w.run(rise - 100*time.Millisecond)
		if _, late := w.run(500 * time.Millisecond); early != balancer.Unhealthy || late != balancer.Healthy {
			t.Errorf("fall %d: %s just before %v, and %s just after", i+1, early, rise, late)
		}
	}
}

func TestTheCauseTellsAHungServerFromOneThatHasLostEtcd(t *testing.T) {
	j, now := NewJudge([]Check{{Name: "a ping"}, {Name: "a read", Timed: true}}), time.Unix(1e9, 0)
	firstFailing := map[string]int{"hung": 0, "cut off": 1, "well": 2}
	for name := range firstFailing {
		j.Add(name)
	}
	for step := range 100 {
		now = now.Add(100 * time.Millisecond)
		for name, first := range firstFailing {
			for check, c := range j.checks {
				j.Sent(name, check, now)
				if step < 10 || check < first {
					j.Answered(name, check, Result{}, now)
				} else if step%30 == 9-check {
					// The read times out a little before the ping.
					j.Answered(name, check, Result{Failure: c.Name + " is not answered"}, now)
				}
			}
		}
		for name, v := range j.Verdicts(now) {
			if v.Health == balancer.Unhealthy && v.Reason != j.checks[firstFailing[name]].Name+" is not answered" || step == 99 && (v.Health == balancer.Healthy) != (name == "well") {
				t.Fatalf("step %d: %s is %+v", step, name, v)
			}
		}
	}
}
