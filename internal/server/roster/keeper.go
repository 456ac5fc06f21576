package roster

import (
	"cmp"
	"maps"
	"sync"
	"time"
)

const (
	// lag is how far one replica's members may be behind another's.
	lag = 10 * time.Second
	// A server that withdraws itself does so within brief of failing its probes. One that crashed is dropped far later.
	brief = 3 * time.Second
)

// Sighting is a member as a replica sees it.
type Sighting struct {
	Name, Node, Zone string
	// Failed and Cause are zero while it is healthy.
	Failed  time.Time
	Cause   string
	Drained bool
}

// Keeper is one replica's roster. It is safe for concurrent use.
type Keeper struct {
	// changed tells Share that there may be something to write.
	changed chan struct{}

	mu     sync.Mutex
	roster Roster
	// seen are the members at the last call of Observe.
	seen map[string]Sighting
	// unseen says since when each server has been a member to the roster, but not to this replica.
	unseen map[string]time.Time
	// rejoin means that the roster may have learned of a loss that a member has since come back from.
	rejoin bool
	// dirty means that the roster has changed since told, which is as Observe last told of it.
	dirty bool
	told  Roster
}

// NewKeeper returns an empty roster.
func NewKeeper() *Keeper {
	return &Keeper{changed: make(chan struct{}, 1), roster: Roster{}, told: Roster{}, unseen: map[string]time.Time{}}
}

// Restore starts from a saved roster, whose losses are no news.
func (k *Keeper) Restore(saved Roster) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.roster.merge(saved)
	k.told = maps.Clone(k.roster)
}

// Roster returns a copy.
func (k *Keeper) Roster() Roster {
	k.mu.Lock()
	defer k.mu.Unlock()
	return maps.Clone(k.roster)
}

// Lost returns the servers that are missed, in order of name.
func (k *Keeper) Lost() []Entry { return k.Roster().at(Lost) }

// Dismiss stops expecting a member that works, and is about to leave. So it is not missed.
func (k *Keeper) Dismiss(now time.Time, name, cause string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if e, known := k.roster[name]; known && e.Stage != Removed {
		e.Stage, e.Left, e.Cause = Removed, now.UTC().Truncate(time.Millisecond), cause
		k.roster[name], k.dirty = e, true
	}
}

// Observe takes all the present members. It returns the servers that have become
// lost or removed, and whether the roster has changed at all, since the last call.
func (k *Keeper) Observe(now time.Time, members []Sighting) (news []Entry, changed bool) {
	now = now.UTC().Truncate(time.Millisecond)
	k.mu.Lock()
	defer k.mu.Unlock()
	seen := make(map[string]Sighting, len(members))
	for _, s := range members {
		seen[s.Name] = s
		k.join(now, s)
	}
	for name, e := range k.roster {
		_, present := seen[name]
		if s, was := k.seen[name]; was && !present {
			k.dirty = true
			if e.Stage != Member && cmp.Or(s.Failed, now).Sub(e.Left) > lag {
				// It went on working after another replica had missed it, so this loss is a new one.
				e.Term, e.Stage = e.Term+1, Member
			}
		}
		if present || e.Stage != Member {
			delete(k.unseen, name)
		} else {
			k.miss(now, e)
		}
	}
	before := k.seen
	k.seen, k.rejoin = seen, false
	if !k.dirty {
		return nil, false
	}
	// A drain is not stored, so it counts only as the server leaves. By then a member that came ahead of it is known.
	k.roster.replace(func(name string) bool { return before[name].Drained })
	k.roster.trim()
	for _, e := range k.roster.sorted() {
		was, known := k.told[e.Name]
		if _, present := seen[e.Name]; present {
			// Another replica has seen it leave first. It is news when this one does too.
			e.Stage = Member
		} else if e.Stage != was.Stage && (e.Stage == Lost || e.Stage == Removed && known) {
			news = append(news, e)
		}
		k.told[e.Name] = e
	}
	maps.DeleteFunc(k.told, func(name string, _ Entry) bool { return k.roster[name].Name == "" })
	k.dirty = false
	select {
	case k.changed <- struct{}{}:
	default:
	}
	return news, true
}

// join starts a term only as a server arrives, so that replicas whose members differ do not take turns to correct each other.
func (k *Keeper) join(now time.Time, s Sighting) {
	was := k.roster[s.Name]
	e := was
	if _, stayed := k.seen[s.Name]; e.Term == 0 || e.Stage != Member && (!stayed || k.rejoin) {
		e = Entry{Name: s.Name, Node: cmp.Or(s.Node, was.Node), Zone: cmp.Or(s.Zone, was.Zone), Term: was.Term + 1, Came: now}
		// One that is back so soon was only restarting, even if it was taken for replaced.
		if was.Stage == Lost || was.Stage == Removed && now.Sub(was.Left) < overlap {
			e.Came, e.Replaces = was.Came, was.Replaces
		}
	}
	e.Node, e.Zone = cmp.Or(e.Node, s.Node), cmp.Or(e.Zone, s.Zone)
	k.roster[s.Name], k.dirty = e, k.dirty || e != was
}

func (k *Keeper) miss(now time.Time, e Entry) {
	s, witnessed := k.seen[e.Name]
	k.unseen[e.Name] = cmp.Or(k.unseen[e.Name], now)
	if !witnessed && now.Sub(k.unseen[e.Name]) < lag {
		return
	}
	e.Stage, e.Left, e.Failed = Lost, now, cmp.Or(s.Failed.UTC().Truncate(time.Millisecond), now)
	e.Node, e.Zone = cmp.Or(s.Node, e.Node), cmp.Or(s.Zone, e.Zone)
	e.Cause, e.Orderly = "it left while no xds-server was watching", s.Drained || now.Sub(e.Failed) < brief
	if witnessed {
		e.Cause = cmp.Or(s.Cause, "it withdrew while healthy, as in a graceful stop")
	}
	k.roster[e.Name], k.dirty = e, true
}

// learn merges another copy. After the first, the members are confirmed again.
func (k *Keeper) learn(other Roster, first bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	before := maps.Clone(k.roster)
	k.roster.merge(other)
	k.dirty, k.rejoin = k.dirty || !maps.Equal(before, k.roster), k.rejoin || first
}
