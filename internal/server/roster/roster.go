// Package roster remembers which apiservers a cluster should have, so that one
// that leaves the members is missed. docs/operations.md has the rules.
//
// Each replica has a copy, and a Lease holds another. Copies merge to the same
// result in any order, so no replica leads, and a stale one undoes nothing.
package roster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/endpoint/address"
)

const (
	formatVersion = 1
	// maxEntries bounds a roster. The servers that were removed longest ago go first.
	maxEntries = 256
	// overlap is how long before a server leaves its replacement may have come.
	overlap = time.Hour
	// fullSize is the least that a highly available control plane has.
	fullSize = 3
)

// Stage is how far a server has gone in one term.
type Stage int

// The stages. Within a term, a server only moves down this list.
const (
	Member Stage = iota
	Lost
	Removed
)

// Entry is what is remembered of one server.
type Entry struct {
	// Name is the advertised address.
	Name string `json:"name"`
	Node string `json:"node,omitempty"`
	Zone string `json:"zone,omitempty"`
	// Term counts the times that it has joined.
	Term  int   `json:"term"`
	Stage Stage `json:"stage"`
	// Came is when it was first seen. A return from being lost does not change it.
	Came time.Time `json:"came"`
	// Replaces names the server whose place it took.
	Replaces string `json:"replaces,omitempty"`
	// Failed is when it stopped working, and Left when it stopped being a member.
	Failed time.Time `json:"failed,omitzero"`
	Left   time.Time `json:"left,omitzero"`
	// Cause is why it failed or, once it is Removed, why it is no longer expected.
	Cause string `json:"cause,omitempty"`
	// Orderly means that it was drained, or withdrew itself.
	Orderly bool `json:"orderly,omitempty"`
}

// Roster holds the entries by name.
type Roster map[string]Entry

type document struct {
	Version int     `json:"version"`
	Servers []Entry `json:"servers"`
}

// Parse reads what Marshal wrote. No text is an empty roster.
func Parse(text []byte) (Roster, error) {
	r := Roster{}
	if len(text) == 0 {
		return r, nil
	}
	var d document
	if err := json.Unmarshal(text, &d); err != nil {
		return nil, err
	}
	if d.Version != formatVersion {
		return nil, fmt.Errorf("version %d is not known to this release, which reads version %d", d.Version, formatVersion)
	}
	for _, e := range d.Servers {
		var err error
		if e.Name, err = address.HostPort(e.Name); err != nil {
			return nil, err
		}
		r[e.Name] = e
	}
	return r, nil
}

// Marshal returns the same text for equal rosters.
func (r Roster) Marshal() []byte {
	text, _ := json.Marshal(document{formatVersion, r.sorted()}) // Plain fields cannot fail.
	return text
}

func (r Roster) sorted() []Entry {
	return slices.SortedFunc(maps.Values(r), func(a, b Entry) int { return cmp.Compare(a.Name, b.Name) })
}

func (r Roster) at(stage Stage) []Entry {
	return slices.DeleteFunc(r.sorted(), func(e Entry) bool { return e.Stage != stage })
}

// merge takes in what another copy knows.
func (r Roster) merge(other Roster) {
	for name, theirs := range other {
		if ours, found := r[name]; !found || compare(theirs, ours) > 0 {
			r[name] = theirs
		}
	}
	r.trim()
}

func (r Roster) trim() {
	if len(r) > maxEntries {
		all := r.sorted()
		slices.SortStableFunc(all, func(a, b Entry) int { return cmp.Or(cmp.Compare(a.Stage, b.Stage), b.Left.Compare(a.Left)) })
		for _, e := range all[maxEntries:] {
			delete(r, e.Name)
		}
	}
}

// compare is a total order of the accounts of one server: the later stage wins, and then the earlier witness.
func compare(a, b Entry) int {
	return cmp.Or(
		cmp.Compare(a.Term, b.Term), cmp.Compare(a.Stage, b.Stage), b.Left.Compare(a.Left), cmp.Compare(a.Replaces, b.Replaces), b.Came.Compare(a.Came),
		cmp.Compare(a.Node, b.Node), cmp.Compare(a.Zone, b.Zone), b.Failed.Compare(a.Failed), cmp.Compare(a.Cause, b.Cause),
		cmp.Compare(fmt.Sprint(a.Orderly), fmt.Sprint(b.Orderly)),
	)
}

// replace gives each lost server's place to a member that has come for it.
func (r Roster) replace() {
	for {
		lost, heir, found := r.bestHeir()
		if !found {
			return
		}
		lost.Stage, lost.Cause, heir.Replaces = Removed, "replaced by "+heir.Name, lost.Name
		r[lost.Name], r[heir.Name] = lost, heir
	}
}

// bestHeir prefers a member on the lost server's node, then one in its zone, and then the server that left nearest to its coming.
func (r Roster) bestHeir() (lost, heir Entry, found bool) {
	var best time.Duration
	for _, l := range r.at(Lost) {
		for _, m := range r.at(Member) {
			if !r.inherits(m, l) {
				continue
			}
			const year = 365 * 24 * time.Hour
			distance := min(m.Came.Sub(l.Left).Abs(), year)
			if l.Node == "" || l.Node != m.Node {
				distance += 2 * year
			}
			if l.Zone != m.Zone {
				distance += year
			}
			if !found || distance < best {
				lost, heir, best, found = l, m, distance, true
			}
		}
	}
	return lost, heir, found
}

// inherits reports whether a member may take a lost server's place.
func (r Roster) inherits(m, lost Entry) bool {
	if m.Replaces != "" || !m.Came.After(lost.Came) || m.Came.Before(lost.Left.Add(-overlap)) {
		return false
	}
	if !m.Came.Before(lost.Failed) {
		return true
	}
	// It came while the other still worked. So does a replacement, but so does each server of a control plane that is being built.
	expected := slices.Concat(r.at(Member), r.at(Lost))
	first := slices.MinFunc(expected, func(a, b Entry) int { return a.Came.Compare(b.Came) }).Came
	extra := 0
	for _, e := range expected {
		if e.Replaces == "" && e.Came.After(first) && !e.Came.Before(lost.Left.Add(-overlap)) {
			extra++
		}
	}
	return 2*extra <= len(expected) && (lost.Orderly || len(r.at(Member)) >= fullSize)
}
