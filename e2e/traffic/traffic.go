// Package traffic sends steady reads, writes and a watch through any config,
// records everything, and judges the record against apilb's promises.
package traffic

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

const (
	stampName = "stamp"
	// Timeout ends each read and write.
	Timeout = 10 * time.Second
	// maxRun stops the traffic by itself if nothing else does.
	maxRun = time.Hour
)

// Run is the traffic of one scenario.
type Run struct {
	// Namespace holds the run's objects.
	Namespace string

	t       cluster.T
	cluster *cluster.Cluster
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	clients []*Client
	ledger  ledger

	stampEvery time.Duration
	mu         sync.Mutex
	stamps     []Stamp
}

// Start stamps an object five times a second. It writes straight to etcd, so
// that no apiserver's fault holds the stamps up.
func Start(t cluster.T, c *cluster.Cluster) *Run { return StartEvery(t, c, 200*time.Millisecond) }

// StartEvery is Start with another time between stamps.
func StartEvery(t cluster.T, c *cluster.Cluster, stampEvery time.Duration) *Run {
	r := &Run{t: t, cluster: c, Namespace: c.Namespace(t), stampEvery: stampEvery}
	r.ctx, r.stop = context.WithTimeout(t.Context(), maxRun)
	t.Cleanup(r.Stop)
	cluster.Must(t, r.stamp())
	r.startLedger()
	r.running.Go(func() {
		every(r.ctx, 0, stampEvery, func() {
			if err := r.stamp(); err != nil && r.ctx.Err() == nil {
				t.Errorf("stamping: %v", err)
			}
		})
	})
	return r
}

// Stamp writes the next stamp now. It is for a run whose period is so long that no other is being written.
func (r *Run) Stamp() {
	r.t.Helper()
	cluster.Must(r.t, r.stamp())
}

func (r *Run) stamp() error {
	next, started := r.stamped()+1, time.Now()
	object := fmt.Sprintf(`{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":%q,"namespace":%q,"uid":"stamp"},"data":{"n":"%d","at":"%d"}}`,
		stampName, r.Namespace, next, started.UnixNano())
	_, err := r.cluster.Etcd.Members[0].Client.Put(r.ctx, "/registry/configmaps/"+r.Namespace+"/"+stampName, object)
	if err != nil {
		return err
	}
	r.noteStamp(started)
	return nil
}

func parseStamp(cm *corev1.ConfigMap) (number int64, at time.Time) {
	number, _ = strconv.ParseInt(cm.Data["n"], 10, 64)
	nanos, _ := strconv.ParseInt(cm.Data["at"], 10, 64)
	return number, time.Unix(0, nanos)
}

// Stop ends the traffic, and waits for the requests under way. What lands before Finish is still judged.
func (r *Run) Stop() {
	r.stop()
	r.running.Wait()
}

// every calls f after a delay and then once in each period, until ctx ends.
func every(ctx context.Context, delay, period time.Duration, f func()) {
	select {
	case <-time.After(delay):
	case <-ctx.Done():
		return
	}
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			f()
		case <-ctx.Done():
			return
		}
	}
}

// Await waits until every client has had a good read and a current event since now.
func (r *Run) Await() {
	r.t.Helper()
	since, stamp := time.Now(), r.stamped()
	for _, c := range r.clients {
		cluster.Eventually(r.t, c.Group+" works", func() error { return c.worksSince(since, stamp) })
	}
}
