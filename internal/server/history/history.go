// Package history keeps what has happened to the servers, and which clients moved.
package history

import (
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// Limit is the most changes that a replica keeps. Failovers get half, so that clients cannot push out the rest.
	Limit = 1000
	// maxMoves is the most clients that one change names.
	maxMoves = 20
	// together is how near in time failovers must be to share a line.
	together = 10 * time.Second
	// skew is how far apart two replicas may see one change.
	skew = 3 * time.Second
)

// History is safe for concurrent use. The zero value is empty.
type History struct {
	mu sync.Mutex
	// changes are in order of time. None is modified once it is here.
	changes []*apilbv1.Change
	// health has, for each cluster, how its servers are.
	health  map[string][]*apilbv1.SavedHealth
	unsaved bool
}

// Word returns the kind as people read it, such as "lost".
func Word(kind apilbv1.ChangeKind) string {
	return strings.ToLower(strings.TrimPrefix(kind.String(), "CHANGE_KIND_"))
}

// Add keeps a change. A failover joins the others of its server, cause and time.
func (h *History) Add(c *apilbv1.Change) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.changes, h.unsaved = insert(h.changes, c), true
	count := 0
	for i, old := range slices.Backward(h.changes) {
		if isFailover(old) == isFailover(c) {
			count++
			if count > Limit/2 {
				h.changes = slices.Delete(h.changes, i, i+1)
				return
			}
		}
	}
}

// SetHealth keeps how a cluster's servers are, for the next start.
func (h *History) SetHealth(cluster string, servers []*apilbv1.SavedHealth) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.health == nil {
		h.health = map[string][]*apilbv1.SavedHealth{}
	}
	h.health[cluster], h.unsaved = servers, true
}

// Newest returns up to n changes, the oldest first. They must not be modified.
func (h *History) Newest(n int) []*apilbv1.Change {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.changes[max(len(h.changes)-n, 0):])
}

// Merge joins the histories of several replicas. What more than one saw is given once, and failovers are added up.
func Merge(histories ...[]*apilbv1.Change) []*apilbv1.Change {
	var all []*apilbv1.Change
	for _, changes := range histories {
		// Each change of the earlier replicas stands for only one of this replica's.
		unmatched := slices.Clone(all)
		for _, c := range changes {
			i := slices.IndexFunc(unmatched, func(other *apilbv1.Change) bool { return alike(c, other, skew) })
			if i < 0 || isFailover(c) || isOfReplica(c) {
				all = insert(all, c)
			} else {
				unmatched = slices.Delete(unmatched, i, i+1)
			}
		}
	}
	return all
}

func isFailover(c *apilbv1.Change) bool {
	return c.GetKind() == apilbv1.ChangeKind_CHANGE_KIND_FAILOVER
}

// isOfReplica reports a replica's own start or stop.
func isOfReplica(c *apilbv1.Change) bool {
	return c.GetKind() == apilbv1.ChangeKind_CHANGE_KIND_STARTED || c.GetKind() == apilbv1.ChangeKind_CHANGE_KIND_STOPPED && c.GetServer() == ""
}

// gist returns a cause without what each replica measures for itself.
func gist(c *apilbv1.Change) string {
	switch c.GetKind() {
	case apilbv1.ChangeKind_CHANGE_KIND_DEGRADED, apilbv1.ChangeKind_CHANGE_KIND_HEALTHY, apilbv1.ChangeKind_CHANGE_KIND_JOINED:
		return ""
	case apilbv1.ChangeKind_CHANGE_KIND_SERVING:
		count, _, _ := strings.Cut(c.GetCause(), ",")
		return count
	default:
		return c.GetCause()
	}
}

func timeOf(c *apilbv1.Change) time.Time { return c.GetTime().AsTime() }

func alike(a, b *apilbv1.Change, within time.Duration) bool {
	return a.GetKind() == b.GetKind() && a.GetServer() == b.GetServer() && a.GetCluster() == b.GetCluster() && gist(a) == gist(b) &&
		timeOf(a).Sub(timeOf(b)).Abs() <= within
}

func insert(changes []*apilbv1.Change, c *apilbv1.Change) []*apilbv1.Change {
	if isFailover(c) {
		if i := slices.IndexFunc(changes, func(other *apilbv1.Change) bool { return alike(c, other, together) }); i >= 0 {
			c = addUp(changes[i], c)
			changes = slices.Delete(changes, i, i+1)
		}
	}
	at := len(changes)
	for at > 0 && timeOf(changes[at-1]).After(timeOf(c)) {
		at--
	}
	return slices.Insert(changes, at, c)
}

func addUp(a, b *apilbv1.Change) *apilbv1.Change {
	sum := proto.CloneOf(a)
	if timeOf(b).Before(timeOf(a)) {
		sum.Time = timestamppb.New(timeOf(b))
	}
	sum.MoveCount += b.GetMoveCount()
	for _, m := range b.GetMoves() {
		if slices.ContainsFunc(sum.GetMoves(), func(known *apilbv1.Move) bool { return known.GetClient() == m.GetClient() }) {
			sum.MoveCount--
		} else if len(sum.GetMoves()) < maxMoves {
			sum.Moves = append(sum.Moves, m)
		}
	}
	return sum
}
