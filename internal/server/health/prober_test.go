package health

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/server/weights"
	"github.com/apilb/apilb/pkg/balancer"
)

// watchCache answers consistent reads as Kubernetes 1.38 does: each waits for a progress notice, and it asks etcd for one at most every 100 ms.
type watchCache struct {
	mu    sync.Mutex
	asked time.Time
}

func (w *watchCache) awaitProgress() {
	w.mu.Lock()
	if now := time.Now(); w.asked.Before(now) {
		w.asked = now.Add(max(progressPeriod-now.Sub(w.asked), 0))
	}
	asked := w.asked
	w.mu.Unlock()
	time.Sleep(time.Until(asked))
}

// The replicas' reads follow each other closely, so the later ones would wait for nearly the whole period, every time.
func TestAServerThatReadsFromItsCacheKeepsItsHealthAndWeight(t *testing.T) {
	const etcd = 4 * time.Millisecond
	synctest.Test(t, func(t *testing.T) {
		var cache watchCache
		live := Check{Name: "a ping", Run: func(context.Context, string) Result { time.Sleep(time.Millisecond); return Result{} }}
		read := Check{Name: "a read", Timed: true, Run: func(_ context.Context, server string) Result {
			time.Sleep(etcd)
			if server == "newer" {
				cache.awaitProgress()
				time.Sleep(etcd)
			}
			return Result{}
		}}
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		var replicas sync.WaitGroup
		for range 3 {
			replicas.Go(func() { expectEqualTreatment(ctx, t, NewProber([]Check{live, read})) })
			time.Sleep(time.Millisecond)
		}
		replicas.Wait()
	})
}

func expectEqualTreatment(ctx context.Context, t *testing.T, prober *Prober) {
	defer prober.Wait()
	prober.Set(ctx, []string{"newer", "older"})
	var controller weights.Controller
	for tick := 1; ctx.Err() == nil; tick++ {
		time.Sleep(Tick)
		verdicts := prober.Verdicts()
		if tick%int(time.Second/Tick) != 0 || ctx.Err() != nil {
			continue
		}
		var servers []weights.Server
		for name, v := range verdicts {
			servers = append(servers, weights.Server{Name: name, Operator: 100, Serving: true, Latency: v.LeastWork})
		}
		got := controller.Weights(time.Now(), servers)
		controller.Observe(time.Now(), nil)
		if v := verdicts["newer"]; v.Health != balancer.Healthy || got["newer"] != got["older"] {
			t.Errorf("the newer server is %v (%s), and the weights are %v", v.Health, v.Reason, got)
			return
		}
	}
}
