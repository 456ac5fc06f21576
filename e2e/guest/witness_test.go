package guest

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/e2e/cluster"
)

// stamper counts up in the ConfigMap that the witnesses watch.
type stamper struct {
	// writing is held during each write, so that a fault never meets one.
	writing sync.Mutex
	through *planeNode

	mu sync.Mutex
	// stored has the time by which each number was stored.
	stored []time.Time
}

func startStamper(t *testing.T, p *plane) *stamper {
	s := &stamper{through: p.live()}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { wait.UntilWithContext(t.Context(), s.stamp, 200*time.Millisecond) })
	return s
}

func (s *stamper) stamp(ctx context.Context) {
	s.writing.Lock()
	defer s.writing.Unlock()
	patch := fmt.Appendf(nil, `{"data": {"number": "%d"}}`, len(s.times()))
	if _, err := s.through.Admin.CoreV1().ConfigMaps(podNamespace).Patch(ctx, "stamp", types.MergePatchType, patch, metav1.PatchOptions{}); err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.stored = append(s.stored, time.Now())
	}
}

func (s *stamper) times() []time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stored
}

// avoid moves the writes to another apiserver.
func (s *stamper) avoid(p *plane, victim *planeNode) {
	s.writing.Lock()
	defer s.writing.Unlock()
	for _, n := range p.nodes {
		if n != victim {
			s.through = n
		}
	}
}

// witness hears the reports of one pod that runs the program of that name.
type witness struct {
	name, address string
	stamps        *stamper

	mu      sync.Mutex
	reports []report
}

type report struct {
	at          time.Time
	kind, value string
}

func listenToWitness(t *testing.T, name string, stamps *stamper) *witness {
	listener := cluster.Value(net.Listen("tcp", hostIP+":0"))(t)
	t.Cleanup(func() { listener.Close() })
	w := &witness{name: name, address: listener.Addr().String(), stamps: stamps}
	go func() {
		// Only one connection is taken, so a container that restarts looks stale from then on.
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		context.AfterFunc(t.Context(), func() { conn.Close() })
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			kind, value, _ := strings.Cut(lines.Text(), " ")
			w.mu.Lock()
			w.reports = append(w.reports, report{time.Now(), kind, value})
			w.mu.Unlock()
		}
	}()
	return w
}

// experience is what a pod went through.
type experience struct {
	reads    int
	failures []string
	slowest  time.Duration
	// longestGap is between two reads that succeeded.
	longestGap time.Duration
	// stale is the longest that a stored number went unseen by the informer, with the time that its report took.
	stale time.Duration
}

func (e experience) String() string {
	const unit = 10 * time.Millisecond
	return fmt.Sprintf("%d reads, the slowest in %s, at most %s apart; stale for %s; %d failed %v",
		e.reads, e.slowest.Round(unit), e.longestGap.Round(unit), e.stale.Round(unit), len(e.failures), e.failures[:min(len(e.failures), 2)])
}

func (w *witness) since(start time.Time) (e experience) {
	w.mu.Lock()
	defer w.mu.Unlock()
	stored, unseen, lastRead := w.stamps.times(), 0, start
	waitedUntil := func(now time.Time) {
		if now.After(start) && unseen < len(stored) {
			e.stale = max(e.stale, now.Sub(stored[unseen]))
		}
	}
	for _, r := range w.reports {
		switch {
		case r.kind == "saw":
			waitedUntil(r.at)
			number, _ := strconv.Atoi(r.value)
			unseen = number + 1
		case r.at.Before(start):
		case r.kind == "read":
			took, _ := time.ParseDuration(r.value)
			e.reads, e.slowest, e.longestGap, lastRead = e.reads+1, max(e.slowest, took), max(e.longestGap, r.at.Sub(lastRead)), r.at
		default:
			e.failures = append(e.failures, r.value)
		}
	}
	waitedUntil(time.Now())
	e.longestGap = max(e.longestGap, time.Since(lastRead))
	return e
}

// calm is how far back the functions below look.
const calm = 2 * time.Second

func (w *witness) awaitStart(t *testing.T) {
	t.Helper()
	eventually(t, w.name+" starts", func() error {
		e := w.since(time.Now().Add(-calm))
		return cluster.Expect(e.reads > 0, "%s", e)
	})
}

// awaitWell waits until the pod reads, and its informer keeps up.
func (w *witness) awaitWell(t *testing.T) {
	t.Helper()
	within(t, time.Minute, w.name+" works", func() error {
		e := w.since(time.Now().Add(-calm))
		return cluster.Expect(e.reads > 1 && len(e.failures) == 0 && e.stale < time.Second, "%s", e)
	})
}

// locate waits until the pod's reads all come to one apiserver from a source with that prefix, and returns the server.
func (w *witness) locate(t *testing.T, p *plane, source string) (found *planeNode) {
	t.Helper()
	within(t, time.Minute, w.name+" is on one apiserver, from "+source, func() error {
		ways, start := map[string]bool{}, time.Now().Add(-calm)
		found = nil
		for _, n := range p.nodes {
			for _, e := range n.audit(t, start) {
				if e.UserAgent == w.name && e.Verb == "get" && e.ObjectRef.Resource == "configmaps" {
					from := e.SourceIPs[len(e.SourceIPs)-1]
					ways[n.Name+" from "+from] = true
					if strings.HasPrefix(from, source) {
						found = n
					}
				}
			}
		}
		return cluster.Expect(len(ways) == 1 && found != nil, "its reads came to %v", ways)
	})
	return found
}
