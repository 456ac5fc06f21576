// Package roster remembers which apiservers a cluster should have, so that one
// that leaves the members is missed. Such a server is lost until it returns, a new
// member takes its place, or an operator forgets it. Clients are never told of it.
//
// Each replica has a copy, and a Lease holds another. Copies merge to the same
// result in any order, so no replica leads, and a stale one undoes nothing. Replicas that
// share a namespace share the Lease, so they must discover the same members.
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
	// overlap is how long before a drained server leaves its replacement may have come.
	overlap = time.Hour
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

// replace gives each lost server's place to a member that has come for it. A member takes
// a place on its own node first, then one in its zone, and of several the one that was left last.
func (r Roster) replace(drained func(name string) bool) {
	for _, near := range []func(a, b Entry) bool{
		func(a, b Entry) bool { return a.Node != "" && a.Node == b.Node },
		func(a, b Entry) bool { return a.Zone == b.Zone },
		func(_, _ Entry) bool { return true },
	} {
		gone := r.at(Lost)
		slices.SortStableFunc(gone, func(a, b Entry) int { return b.Left.Compare(a.Left) })
		for _, lost := range gone {
			for _, m := range r.at(Member) {
				if near(m, lost) && m.inherits(lost, drained(lost.Name)) {
					lost.Stage, lost.Cause, m.Replaces = Removed, "replaced by "+m.Name, lost.Name
					r[lost.Name], r[m.Name] = lost, m
					break
				}
			}
		}
	}
}

// inherits reports whether a member may take a lost server's place. One that came while
// the other still worked may as well have been added to it, unless the other was then drained.
func (e Entry) inherits(lost Entry, drained bool) bool {
	cameAhead := drained && lost.Left.Sub(e.Came) < overlap
	return e.Replaces == "" && e.Came.After(lost.Came) && (cameAhead || !e.Came.Before(lost.Failed))
}
