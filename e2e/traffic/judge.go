package traffic

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

// History is a whole run, and what the cluster held after it.
type History struct {
	Records []Record
	// Applied counts how often each write took effect, by token.
	Applied map[string]int
	// Stamps are in order, from number 1.
	Stamps []Stamp
	End    time.Time

	// maxWait, if set, replaces MaxWait.
	maxWait time.Duration
}

// Peek returns the history so far, without Applied.
func (r *Run) Peek() History {
	h := History{End: time.Now(), Stamps: r.stampsSoFar()}
	for _, c := range r.clients {
		h.Records = append(h.Records, c.Record())
	}
	return h
}

// Finish stops the traffic. The last server that runs must be healthy. If the test fails, the history is kept in a file.
func (r *Run) Finish() History {
	end := time.Now()
	r.Stop()
	h := r.Peek()
	h.End, h.Applied = end, r.readLedger()
	for i, c := range r.clients {
		h.Records[i].Counted = r.counted(c)
	}
	list, err := r.admin().List(r.t.Context(), metav1.ListOptions{})
	cluster.Must(r.t, err)
	for _, cm := range list.Items {
		h.Applied[cm.Data["token"]]++
		for _, finalizer := range cm.Finalizers {
			h.Applied[strings.TrimPrefix(finalizer, tokenPrefix)]++
		}
	}
	path := filepath.Join(cluster.Dir(r.t), "history.log")
	r.t.Cleanup(func() {
		if r.t.Failed() {
			text, _ := json.MarshalIndent(h, "", " ")
			cluster.Must(r.t, os.WriteFile(path, text, 0o600))
		}
	})
	return h
}

// Summary is what a group of clients suffered.
type Summary struct {
	Reads, FailedReads, Writes, FailedWrites int
	// HeldWrites are among the failed.
	HeldWrites int
	// Kinds has the other requests, by Op.Kind.
	Kinds map[string]Tally
	// UnexplainedWrites failed without saying that their outcome is unknown, though they were applied.
	UnexplainedWrites int
	// Twice counts writes applied more than once, and Lost those acknowledged and not applied.
	Twice, Lost int
	// SteppedBack counts the counters in which, at any time in the run, a value replaced a higher one.
	SteppedBack int
	// Backwards counts reads behind an earlier one, or behind the client's start.
	Backwards int
	// CutShort counts the requests that failed before their own timeout, and CutWatches the watches opened after the first.
	CutShort, CutWatches int
	// Relists counts lists after the first. Missed and Repeated count events.
	Relists, Missed, Repeated int
	Slowest, P90              time.Duration
	// Age is the oldest that an informer's stamp ever looked.
	Age time.Duration
	// Stall is the longest wait for a read, and Behind the longest that an informer lacked a stamp
	// which etcd had. Unlike Slowest and Age, they leave out the time in which a Stamp was due.
	Stall, Behind time.Duration
	// Served counts good requests by server, and Written the writes among them.
	Served, Written map[string]int
	// FirstError is one of the failures.
	FirstError string

	maxWait time.Duration
}

// Tally counts the requests of one kind. Unknown are among the failed.
type Tally struct {
	Count, Failed, Unknown int
	Slowest                time.Duration
}

func (t Tally) add(op Op) Tally {
	t.Count, t.Slowest = t.Count+1, max(t.Slowest, op.End.Sub(op.Start))
	if op.Err != "" {
		t.Failed++
	}
	if op.Unknown {
		t.Unknown++
	}
	return t
}

// Judge summarises a group over the whole run.
func (h History) Judge(group string) Summary { return h.Between(group, time.Time{}, h.End) }

// Between summarises a group's requests that started in a window, and its informers during it.
func (h History) Between(group string, from, to time.Time) Summary {
	s := Summary{Served: map[string]int{}, Written: map[string]int{}, Kinds: map[string]Tally{}, maxWait: cmp.Or(h.maxWait, MaxWait)}
	var latencies []time.Duration
	for _, record := range h.Records {
		if record.Group != group {
			continue
		}
		if !slices.IsSorted(record.Counted) {
			s.SteppedBack++
		}
		// Ops are in order of ending, so newest[i] is the newest that the first i saw.
		newest := []int64{record.Floor}
		for i, op := range record.Ops {
			newest = append(newest, max(newest[i], op.Stamp))
			if op.Start.Before(from) || op.Start.After(to) {
				continue
			}
			s.FirstError = cmp.Or(s.FirstError, op.Err)
			if op.Err == "" {
				s.Served[op.Server]++
			} else if op.End.Sub(op.Start) < Timeout {
				s.CutShort++
			}
			if op.Kind != "" {
				s.Kinds[op.Kind] = s.Kinds[op.Kind].add(op)
			}
			if op.Token != "" {
				s.judgeWrite(op, h.Applied)
			}
			if op.Token+op.Kind != "" {
				continue
			}
			s.Reads++
			latencies = append(latencies, op.End.Sub(op.Start))
			s.Stall = max(s.Stall, waited(h.Stamps, op.Start, op.End))
			earlier := i
			for earlier > 0 && !record.Ops[earlier-1].End.Before(op.Start) {
				earlier--
			}
			if op.Err != "" {
				s.FailedReads++
			} else if op.Stamp < newest[earlier] {
				s.Backwards++
			}
		}
		for i, at := range record.Watches {
			if i > 0 && at.After(from) && at.Before(to) {
				s.CutWatches++
			}
		}
		s.judgeEvents(record.Events, from, to)
		s.Behind = max(s.Behind, h.behind(record, from, to))
	}
	slices.Sort(latencies)
	if len(latencies) > 0 {
		s.Slowest, s.P90 = latencies[len(latencies)-1], latencies[len(latencies)*9/10]
	}
	return s
}

func (s *Summary) judgeWrite(op Op, applied map[string]int) {
	if op.Kind == "" {
		s.Writes++
		if op.Held {
			s.HeldWrites++
		}
		if op.Err != "" {
			s.FailedWrites++
		} else {
			s.Written[op.Server]++
		}
	}
	switch times := applied[op.Token]; {
	case times > 1:
		s.Twice++
	case times == 0 && op.Err == "" && applied != nil:
		s.Lost++
	case times == 1 && op.Err != "" && !op.Unknown:
		s.UnexplainedWrites++
	}
}

func (s *Summary) judgeEvents(events []Event, from, to time.Time) {
	for i, e := range events {
		replaced := to
		if i+1 < len(events) && events[i+1].At.Before(to) {
			replaced = events[i+1].At
		}
		if replaced.After(from) && !e.At.After(to) {
			s.Age = max(s.Age, replaced.Sub(e.Stamped))
		}
		switch {
		case i == 0 || e.At.Before(from) || e.At.After(to):
		case e.List:
			s.Relists++
		case e.Stamp <= events[i-1].Stamp:
			s.Repeated++
		default:
			s.Missed += int(e.Stamp - events[i-1].Stamp - 1)
		}
	}
}

// behind returns the longest that a client's informer lacked a stamp, of the waits that reach into a window.
func (h History) behind(record Record, from, to time.Time) (longest time.Duration) {
	if record.InformerStart.IsZero() {
		return 0
	}
	// Until its first event, it lacks every stamp.
	lacksSince := record.InformerStart
	for _, e := range record.Events {
		if e.At.After(to) {
			break
		}
		if e.At.After(from) {
			longest = max(longest, waited(h.Stamps, lacksSince, e.At))
		}
		lacksSince = h.End
		if e.Stamp < int64(len(h.Stamps)) {
			lacksSince = h.Stamps[e.Stamp].Written
		}
	}
	return max(longest, waited(h.Stamps, lacksSince, to))
}

// Busiest returns the busiest server's requests over the mean of n servers. If
// none answered at all, it returns the worst there is, which is n.
func (s Summary) Busiest(n int) float64 {
	var most, total int
	for _, count := range s.Served {
		most, total = max(most, count), total+count
	}
	if total == 0 {
		return float64(n)
	}
	return float64(most*n) / float64(total)
}
