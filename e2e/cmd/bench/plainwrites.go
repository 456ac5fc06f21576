package main

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// failedUnwithheld is how many of one client's writes failed in one fault of this
// scenario, on the reference machine, with each body sent along with its headers.
var failedUnwithheld = map[string]float64{balanced: 2.37, reading: 2.57}

// writeFigures are by contender, and cover the clients that a fault met.
type writeFigures struct {
	met, writes, unknown, held, other, slowest, slowestWithheld map[string]float64
}

// plainWrites has open-loop creates and patches meet hangs and black holes in turn.
func plainWrites(b *bench) {
	c, rounds, names := b.cluster(), cmp.Or(*writeRounds, 100), []string{reading, balanced}
	f := writeFigures{zeros(names...), zeros(names...), zeros(names...), zeros(names...), zeros(names...), zeros(names...), zeros(names...)}
	var runs []*traffic.Run
	for n := range rounds {
		run := traffic.Start(b, c)
		runs = append(runs, run)
		passed := cluster.Run(b.Context(), func(t cluster.T) {
			defer run.Stop()
			newRound(t, c, run, n).writeThrough([]cluster.Fault{cluster.Hang, cluster.BlackHole}[n%2], f)
		})
		cluster.Must(b, cluster.Expect(passed, "round %d did not finish", n+1))
	}
	// What the last black hole swallowed may still be sent again.
	cluster.Sleep(b, 5*time.Second)
	twice, rate, targets := zeros(names...), zeros(names...), limits{}
	for _, run := range runs {
		h := run.Finish()
		for _, name := range names {
			s := h.Judge(name)
			twice[name] += float64(s.Twice)
			if s.Lost+s.UnexplainedWrites > 0 {
				b.Errorf("%s: %v", name, s.Broken())
			}
		}
	}
	for _, name := range names {
		cluster.Must(b, cluster.Expect(f.met[name] > 0, "no fault met %s, so the scenario proves nothing", name))
		rate[name], targets[name] = (f.unknown[name]+f.other[name])/f.met[name], failedUnwithheld[name]/20
	}
	b.add("times that a fault met a client", f.met, nil)
	b.add("their writes", f.writes, nil)
	b.add("failed with an unknown outcome", f.unknown, nil)
	b.add("held behind one in doubt", f.held, nil)
	b.add("failed otherwise", f.other, nil)
	b.add("failed, not held, for each fault and client", rate, targets)
	b.add("slowest that succeeded, s", f.slowest, nil)
	b.add("slowest that was withheld, s", f.slowestWithheld, limits{balanced: 0.5, reading: 0.5})
	b.add("applied twice", twice, limits{balanced: 0, reading: 0})
	b.note("faults", float64(rounds))
}

// writeThrough puts six clients of each contender on the victim, each with a balancer of its own, through a fault.
// That lasts five seconds, since a write in doubt is given up only after three. It ends early if every write has got past it.
func (r *round) writeThrough(fault cluster.Fault, f writeFigures) {
	mix := traffic.Mix{WriteEvery: 200 * time.Millisecond, NoInformer: true}
	for range 6 {
		r.addReading(1, mix)
		r.addBalanced(mix)
	}
	r.awaitWriters(3)
	met := r.onVictim()
	cluster.Sleep(r, rand.N(mix.WriteEvery))
	from := time.Now()
	heal := fault.Inject(r, r.victim)
	silent := time.Now()
	time.Sleep(1500 * time.Millisecond)
	if slices.ContainsFunc(met, func(w writer) bool { return w.Troubled(250 * time.Millisecond) }) {
		time.Sleep(3500 * time.Millisecond)
	}
	to := time.Now()
	heal()
	r.run.Stop()
	for _, w := range met {
		ops := slices.DeleteFunc(slices.Clone(w.Record().Ops), func(op traffic.Op) bool { return op.End.Before(from) })
		f.count(r, w.Group, ops, silent, to)
	}
}

// count adds one client's writes, given when its server was silent.
func (f writeFigures) count(t cluster.T, name string, ops []traffic.Op, silent, to time.Time) {
	f.met[name]++
	// Behind a write that the fault caught under way, another may have waited its turn.
	caught := slices.ContainsFunc(ops, func(op traffic.Op) bool { return op.Start.Before(silent) && (op.Err != "" || op.End.After(to)) })
	for _, op := range ops {
		f.writes[name]++
		took := op.End.Sub(op.Start).Seconds()
		switch {
		case op.Unknown:
			f.unknown[name]++
		case op.Held || name == reading && op.Err != "" && followsDoubt(op, ops):
			f.held[name]++
		case op.Err != "":
			f.other[name]++
			t.Logf("%s: %s", name, op.Err)
		default:
			f.slowest[name] = max(f.slowest[name], took)
			if !caught && op.Start.After(silent) && op.Start.Before(to) {
				f.slowestWithheld[name] = max(f.slowestWithheld[name], took)
			}
		}
	}
}

// followsDoubt reports whether a patch came after one whose outcome is unknown. The reading
// proxy breaks the connection of a write that it holds back, so the error does not say why.
func followsDoubt(op traffic.Op, ops []traffic.Op) bool {
	return op.Patch && slices.ContainsFunc(ops, func(earlier traffic.Op) bool {
		return earlier.Patch && earlier.Unknown && earlier.Start.Before(op.Start)
	})
}
