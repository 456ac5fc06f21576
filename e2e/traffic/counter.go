package traffic

import (
	"context"
	"fmt"
	"regexp"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/apilb/apilb/e2e/cluster"
)

// Count is the kind of an unconditional patch that sets a client's counter.
const Count = "count"

const counterPrefix = "counter-"

var storedCount = regexp.MustCompile(`count=(\d+);`)

// counter is a client's own object, which it sets to 1, 2, 3 and so on. After an error it repeats the value.
type counter struct {
	// last, unless it is zero, is the value to stop at.
	confirmed, last atomic.Int64
}

func (r *Run) counterKey(client string) string {
	return "/registry/configmaps/" + r.Namespace + "/" + counterPrefix + client
}

func (r *Run) startCounter(c *Client) {
	_, err := r.admin().Create(r.ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: counterPrefix + c.name}}, metav1.CreateOptions{})
	cluster.Must(r.t, err)
	r.running.Go(func() {
		every(r.ctx, 0, c.mix.CountEvery, func() {
			if !c.DoneCounting() {
				c.perform(r.ctx, c.countUp)
			}
		})
	})
}

func (c *Client) countUp(ctx context.Context, op *Op) error {
	op.Kind = Count
	patch := fmt.Appendf(nil, `{"data":{"count":"count=%d;"}}`, c.counter.confirmed.Load()+1)
	_, err := c.configMaps.Patch(ctx, counterPrefix+c.name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err == nil {
		c.counter.confirmed.Add(1)
	}
	return err
}

// Confirmed returns the last value of the client's counter that a server confirmed.
func (c *Client) Confirmed() int64 { return c.counter.confirmed.Load() }

// StopCountingAfter lets the client confirm only so many more values, at least one.
func (c *Client) StopCountingAfter(more int64) { c.counter.last.Store(c.Confirmed() + more) }

// DoneCounting reports whether it has confirmed them.
func (c *Client) DoneCounting() bool {
	last := c.counter.last.Load()
	return last > 0 && c.Confirmed() >= last
}

// counted returns the values that etcd stored for a client's counter, in order.
func (r *Run) counted(c *Client) []int64 {
	r.ledger.mu.Lock()
	defer r.ledger.mu.Unlock()
	return r.ledger.counts[r.counterKey(c.name)]
}
