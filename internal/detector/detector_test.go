package detector

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
)

const ms = time.Millisecond

// script is how a scripted server answers each question. The zero value passes in a millisecond.
type script struct {
	// silent is until when it answers nothing.
	silent Time
	// delay and fault are those of a Ready ping, and rtt is added to all.
	delay, rtt time.Duration
	fault      Fault
	// stream is the time between the messages of an open watch, or zero.
	stream time.Duration
}

// world drives a detector as a pool does, with servers a, b and c in that order of preference.
type world struct {
	*Detector
	now, due Time
	servers  []*Server
	scripts  [3]script
	pending  []flight
	events   []Event
	// changes lists each change of verdict, and pings counts by server and question.
	changes []string
	pings   [3][3]int
}

type flight struct {
	Ping
	sent Time
}

// newWorld returns one that has run for a while, with a busy watch on a.
func newWorld(stream time.Duration, rtt time.Duration) *world {
	w := &world{Detector: New(1), now: time.Hour}
	for i := range w.scripts {
		w.servers, w.scripts[i].rtt = append(w.servers, &Server{Listed: true, Sound: true, Spare: true}), rtt
	}
	w.servers[0].Traffic.OpenSince, w.scripts[0].stream = w.now, stream
	w.run(3 * time.Minute)
	w.changes, w.pings = nil, [3][3]int{}
	return w
}

func (w *world) silence(d time.Duration, which ...int) {
	for _, i := range which {
		w.scripts[i].silent = w.now + d
	}
}

func (w *world) report(i int, e Event) {
	e.Server = w.servers[i]
	w.events = append(w.events, e)
}

func (w *world) answer(f flight) (answered bool) {
	i := slices.Index(w.servers, f.Server)
	s, e := w.scripts[i], Event{Kind: Pinged, Question: f.Question}
	if f.Question == Ready || s.fault == Unreachable || s.fault == Unready {
		e.Fault = s.fault
	}
	if f.Question != Ready {
		s.delay = 0
	}
	if w.now >= f.sent+Routine {
		e.Fault = Silent
	} else if w.now < max(f.sent, s.silent)+s.delay+max(s.rtt, ms) {
		return false
	}
	w.report(i, e)
	return true
}

// run steps only when the detector asked, or its contract says so.
func (w *world) run(d time.Duration) {
	for end := w.now + d; w.now < end; w.now += ms {
		w.pending = slices.DeleteFunc(w.pending, w.answer)
		for i, s := range w.scripts[:len(w.servers)] {
			if t := &w.servers[i].Traffic; s.stream != 0 && w.now >= s.silent && w.now%s.stream == 0 {
				t.Heard, t.Messages, w.due = w.now, t.Messages+1, min(w.due, w.now+Quiet)
			}
		}
		if w.now >= w.due || len(w.events) > 0 {
			w.step()
		}
	}
}

func (w *world) step() {
	var before []Verdict
	for _, s := range w.servers {
		before = append(before, s.Verdict())
	}
	pings, due := w.Step(w.now, w.servers, w.events)
	w.events, w.due = nil, due
	if due <= w.now {
		panic("the detector asks for a step in the past")
	}
	for _, p := range pings {
		if slices.ContainsFunc(w.pending, func(f flight) bool { return f.Server == p.Server && f.Question == p.Question }) {
			panic("the same question is open twice")
		}
		w.pending = append(w.pending, flight{p, w.now})
		w.pings[slices.Index(w.servers, p.Server)][p.Question]++
	}
	for i, s := range w.servers {
		if v := s.Verdict(); !v.Is(before[i].State, before[i].Fault) {
			change := fmt.Sprintf("%c %s", 'a'+i, []string{"up", "avoided", "suspect", "down"}[v.State])
			if v.State == Down || v.State == Avoided && v.Fault <= Slow {
				change += "/" + v.Fault.String()
			}
			w.changes = append(w.changes, change)
		}
	}
}

// stage is something done, the time that follows, and the changes in that time.
type stage struct {
	do    func(*world)
	lasts time.Duration
	want  string
}

func silence(d time.Duration, which ...int) func(*world) {
	return func(w *world) { w.silence(d, which...) }
}

func answers(fault Fault, delay time.Duration, which ...int) func(*world) {
	return func(w *world) {
		for _, i := range which {
			w.scripts[i].fault, w.scripts[i].delay = fault, delay
		}
	}
}

func event(e Event) func(*world) { return func(w *world) { w.report(0, e) } }

func lostOn(which ...int) func(*world) {
	return func(w *world) {
		for _, i := range which {
			w.report(i, Event{Kind: HedgeLost})
		}
	}
}

func served(stored bool) func(*world) {
	return func(w *world) {
		if t := &w.servers[0].Traffic; stored {
			t.Served, t.Stored = w.now, w.now
		} else {
			t.Served = w.now
		}
	}
}

func pauseSelf(d time.Duration) func(*world) { return func(w *world) { w.now += d } }

func TestVerdicts(t *testing.T) {
	lost, lostStored := event(Event{Kind: HedgeLost}), event(Event{Kind: HedgeLost, Stored: true})
	refused := func(w *world) {
		w.scripts[0].fault = Unreachable
		w.report(0, Event{Kind: Failed, Fault: Unreachable})
	}
	for name, stages := range map[string][]stage{
		"one falls silent, and returns": {
			{silence(10*time.Second, 0), 290 * ms, ""},
			{nil, 270 * ms, "a suspect"},
			{nil, 2800 * ms, ""},
			{nil, 800 * ms, "a down/silent"},
			{nil, 13 * time.Second, "a avoided, a up"},
		},
		"a short pause":   {{silence(250*ms, 0), 5 * time.Second, ""}},
		"a longer pause":  {{silence(time.Second, 0), 1100 * ms, "a suspect, a avoided"}, {nil, time.Second, "a up"}},
		"two fall silent": {{silence(time.Hour, 0, 1), 700 * ms, ""}, {nil, 400 * ms, "a suspect, b suspect"}},
		"two fall silent, and the third is asked again and again": {
			{func(w *world) { *w = *newWorld(200*ms, 150*ms) }, 0, ""}, {silence(time.Hour, 0, 1), 2500 * ms, "a suspect, b suspect"},
		},
		"all fall silent": {{silence(time.Minute, 0, 1, 2), 2 * time.Minute, ""}},
		"all pause, and the first in use is the last back": {
			{silence(4*time.Second, 1, 2), 0, ""}, {silence(6*time.Second, 0), time.Minute, ""},
		},
		"all pause, and one never returns": {
			{silence(4*time.Second, 1, 2), 0, ""}, {silence(time.Hour, 0), 6500 * ms, ""}, {nil, 2 * time.Second, "a suspect, a down/silent"},
		},
		"this process pauses, and its ping with it": {
			{silence(10150*ms, 0), 100 * ms, ""}, {pauseSelf(10 * time.Second), 5 * time.Second, ""},
		},
		"a process that keeps pausing still fails over": {
			{silence(time.Hour, 0), 200 * ms, ""}, {pauseSelf(time.Second), 100 * ms, ""}, {pauseSelf(time.Second), 150 * ms, "a suspect"},
		},
		"refused, at once": {
			{refused, ms, "a down/unreachable"}, {nil, 3 * time.Second, ""}, {answers(None, 0, 0), 6 * time.Second, "a avoided, a up"},
		},
		"a server that flaps stays out longer": {
			{silence(time.Second, 0), 5 * time.Second, "a suspect, a avoided, a up"},
			{silence(time.Second, 0), 4900 * ms, "a suspect, a avoided"},
			{nil, 200 * ms, "a up"},
			{silence(time.Second, 0), 16900 * ms, "a suspect, a avoided"},
			{nil, 200 * ms, "a up"},
		},
		"unready alone": {{answers(Unready, 0, 0), 5600 * ms, "a down/unready"}},
		"unready together": {
			{answers(Unready, 0, 0, 1, 2), 62 * time.Second, ""},
			{answers(None, 0, 0, 1, 2), 0, ""},
			{func(w *world) { w.servers[1].probes[Ready].gap, w.due = 0, 0 }, time.Minute, ""},
		},
		"lost etcd alone": {{answers(NoStorage, 2*time.Second, 0), 4 * time.Second, ""}, {nil, 7 * time.Second, "a down/no_storage"}},
		"lost etcd together, and the others say so late": {
			{answers(NoStorage, 0, 0), 0, ""},
			{event(Event{Kind: Checked, Fault: NoStorage}), 2400 * ms, ""},
			{answers(NoStorage, 2*time.Second, 1, 2), 20 * time.Second, ""},
			{answers(None, 0, 1), time.Second, ""},
			{answers(None, 0, 0, 2), time.Minute, ""},
		},
		"a broken stream":   {{event(Event{Kind: Failed, Fault: Silent}), time.Minute, ""}},
		"three lost hedges": {{lost, 200 * ms, ""}, {lost, 200 * ms, ""}, {lost, 29 * time.Second, "a avoided/slow"}, {nil, 2 * time.Second, "a up"}},
		"a slow server's hold ends when the last of the others is slower": {
			{lostOn(1, 2), 200 * ms, ""},
			{lostOn(1, 2), 200 * ms, ""},
			{lostOn(1, 2), time.Second, "b avoided/slow, c avoided/slow"},
			{lost, 200 * ms, ""},
			{lost, 200 * ms, ""},
			{lost, ms, "a avoided/slow, b up, c up"},
		},
		"a hold is lifted while no other is well": {
			{refused, time.Second, "a down/unreachable"},
			{answers(None, 0, 0), 800 * ms, "a avoided"},
			{func(w *world) { w.servers[1].Sound, w.servers[2].Sound, w.due = false, false, w.now }, ms, "a up"},
			{func(w *world) { w.servers[1].Sound, w.due = true, w.now }, ms, "a avoided"},
		},
		"three in one instant":    {{lost, ms, ""}, {lost, ms, ""}, {lost, time.Second, ""}},
		"an answer between":       {{lost, 200 * ms, ""}, {lost, ms, ""}, {served(false), 200 * ms, ""}, {lost, time.Second, ""}},
		"a cached answer between": {{lostStored, 200 * ms, ""}, {lostStored, ms, ""}, {served(false), 200 * ms, ""}, {lostStored, ms, "a avoided/slow"}},
		"etcd stalls for all, and the others refuse the ping's credentials": {
			{answers(NoStorage, 2*time.Second, 0), 0, ""}, {answers(Inconclusive, 0, 1, 2), time.Minute, ""},
		},
		"refused credentials do not bring back a server that has lost etcd": {
			{answers(NoStorage, 0, 0), 11 * time.Second, "a down/no_storage"},
			{answers(Inconclusive, 0, 0), time.Minute, ""},
			{answers(None, 0, 0), 7 * time.Second, "a avoided, a up"},
		},
		"refused credentials show that a server is back": {
			{refused, time.Second, "a down/unreachable"}, {answers(Inconclusive, 0, 0), 6 * time.Second, "a avoided, a up"},
		},
		"a suspicion ends within a hold": {
			{lost, 200 * ms, ""},
			{lost, 200 * ms, ""},
			{lost, ms, "a avoided/slow"},
			{silence(time.Second, 0), 25 * time.Second, "a suspect, a avoided"},
			{nil, 6 * time.Second, "a up"},
		},
	} {
		w := newWorld(200*ms, 0)
		for i, s := range stages {
			w.changes = nil
			if s.do != nil {
				s.do(w)
			}
			w.run(s.lasts)
			if strings.Join(w.changes, ", ") != s.want {
				t.Errorf("%s, stage %d: got %q, want %q", name, i+1, w.changes, s.want)
			}
		}
	}
}

func TestTimeoutsFollowTheRoundTrip(t *testing.T) {
	for _, rtt := range []time.Duration{ms, 150 * ms, 600 * ms} {
		w := newWorld(200*ms, rtt)
		w.run(5 * time.Minute)
		if got := w.servers[0].RTT(); got != rtt {
			t.Errorf("a round trip of %v was measured as %v", rtt, got)
		}
		// That is a lost packet, with its retransmission.
		w.silence(200*ms+rtt, 0)
		w.run(5 * time.Second)
		w.silence(time.Hour, 0)
		w.run(600*ms + 3*rtt)
		if !slices.Equal(w.changes, []string{"a suspect"}) {
			t.Errorf("at %v: got %q", rtt, w.changes)
		}
	}
}

func TestPingsAreFew(t *testing.T) {
	for name, test := range map[string]struct {
		stream time.Duration
		do     func(*world)
		// most is for all servers, in ten minutes.
		most int
	}{
		"a busy watch":           {200 * ms, func(*world) {}, 120 + 30},
		"a quiet watch":          {0, func(*world) {}, 120 + 30},
		"a watch that is uneven": {400 * ms, func(*world) {}, 120 + 30 + 150},
		"a watch that is sparse": {time.Second, func(*world) {}, 120 + 30},
		"an idle client":         {0, func(w *world) { w.servers[0].Traffic.OpenSince = 0 }, 0},
		"etcd is down for all":   {0, answers(NoStorage, 2*time.Second, 0, 1, 2), 6 * 125},
		"all are silent":         {0, silence(time.Hour, 0, 1, 2), 7 * 125},
		"one server":             {0, func(w *world) { w.servers = w.servers[:1] }, 0},
	} {
		w := newWorld(test.stream, 0)
		test.do(w)
		w.run(10 * time.Minute)
		total := 0
		for _, byQuestion := range w.pings {
			total += byQuestion[Live] + byQuestion[Ready] + byQuestion[Redial]
		}
		if total > test.most || total < test.most/2 {
			t.Errorf("%s: %d pings (%v), want at most %d", name, total, w.pings, test.most)
		}
	}
}

// Whatever has happened, once all are well again every server returns.
func TestNoVerdictSticks(t *testing.T) {
	for seed := range uint64(40) {
		random, w := rand.New(rand.NewPCG(seed, 0)), newWorld(200*ms, 0)
		faults := []Fault{None, None, Inconclusive, Unready, Unreachable, NoStorage}
		for range 30 {
			i := random.IntN(3)
			w.run(time.Duration(random.IntN(3000)) * ms)
			switch random.IntN(4) {
			case 0:
				w.silence(time.Duration(random.IntN(8000))*ms, i)
			case 1:
				w.scripts[i].fault = faults[random.IntN(len(faults))]
			case 2:
				w.report(i, Event{Kind: []Kind{Checked, Failed, HedgeLost}[random.IntN(3)], Fault: append(faults, Silent)[random.IntN(len(faults)+1)]})
			default:
				w.now += time.Duration(random.IntN(2000)) * ms
			}
		}
		answers(None, 0, 0, 1, 2)(w)
		w.run(8*time.Second + 2*Routine + maxHold)
		for i, s := range w.servers {
			if s.Verdict().State != Up {
				t.Errorf("seed %d: server %d stays %+v, after %q", seed, i, s.Verdict(), w.changes)
			}
		}
	}
}

func TestMedianIgnoresOutliersAndFollowsAChange(t *testing.T) {
	var m Median
	var got []time.Duration
	for _, sample := range []time.Duration{3, 1, 900, 1, 1, 900, 50, 50, 50} {
		m.Add(sample)
		got = append(got, m.Value())
	}
	if want := []time.Duration{3, 1, 3, 1, 1, 1, 50, 50, 50}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
