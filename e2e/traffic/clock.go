package traffic

import (
	"slices"
	"sort"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
)

// Stamp is the writing of one. While it is due and not written, the machine is
// overloaded or etcd stalls. No move would help then, so that time is not held against a client.
type Stamp struct{ Due, Written time.Time }

// waited returns the time between two moments, less that in which a stamp was due.
func waited(stamps []Stamp, from, to time.Time) time.Duration {
	wait := to.Sub(from)
	first := sort.Search(len(stamps), func(i int) bool { return stamps[i].Written.After(from) })
	for _, s := range stamps[first:] {
		if !s.Due.Before(to) {
			break
		}
		wait -= min(s.Written.Sub(from), to.Sub(from)) - max(s.Due.Sub(from), 0)
	}
	return wait
}

// noteStamp records that etcd has acknowledged the next stamp.
func (r *Run) noteStamp(started time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	stamp := Stamp{Due: started, Written: time.Now()}
	if len(r.stamps) > 0 {
		// A starved process also starts late. Time that the last stamp took is not counted again.
		last := r.stamps[len(r.stamps)-1].Written
		stamp.Due = slices.MinFunc([]time.Time{started, last.Add(r.stampEvery)}, time.Time.Compare)
	}
	r.stamps = append(r.stamps, stamp)
}

func (r *Run) stampsSoFar() []Stamp {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clip(r.stamps)
}

// stamped returns the number of the last stamp that etcd has acknowledged.
func (r *Run) stamped() int64 { return int64(len(r.stampsSoFar())) }

// Waited returns how much of the time from a moment to the last stamp would be held against a client.
func (r *Run) Waited(since time.Time) time.Duration {
	stamps := r.stampsSoFar()
	return waited(stamps, since, stamps[len(stamps)-1].Written)
}

// Outlast lets a fault last until a client that waits for its end has exceeded MaxWait, or its reads have timed out.
func (r *Run) Outlast() {
	r.t.Helper()
	const margin = time.Second
	for start := time.Now(); r.Waited(start) < MaxWait+margin && time.Since(start) < Timeout+margin; {
		cluster.Sleep(r.t, 100*time.Millisecond)
	}
}
