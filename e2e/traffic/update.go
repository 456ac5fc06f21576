package traffic

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"strconv"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	coordinationv1 "k8s.io/api/coordination/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

// The kinds of conditional write.
const (
	Renewal      = "lease renewal"
	StatusUpdate = "status update"
)

// updater returns a write that changes the version which the last one left, as a controller does. After a failure it reads first.
func updater[O metav1.Object](kind string, object O, get func(context.Context, string, metav1.GetOptions) (O, error),
	update func(context.Context, O, metav1.UpdateOptions) (O, error), change func(O),
) func(context.Context, *Op) error {
	name, stale := object.GetName(), false
	return func(ctx context.Context, op *Op) (err error) {
		if stale {
			if object, err = get(ctx, name, metav1.GetOptions{}); err != nil {
				return err
			}
		}
		op.Kind, op.Token = kind, fmt.Sprintf("w%d", writes.Add(1))
		object.SetAnnotations(map[string]string{"token": "token=" + op.Token + ";"})
		change(object)
		object, err = update(ctx, object, metav1.UpdateOptions{})
		stale = err != nil
		return err
	}
}

// updaters makes a Lease and an object with a status, and returns the writes of each.
func (r *Run) updaters(c *Client) (renew, updateStatus func(context.Context, *Op) error) {
	admin, meta := r.lastServer().Admin, metav1.ObjectMeta{Name: c.name}
	lease, err := admin.CoordinationV1().Leases(r.Namespace).Create(r.ctx, &coordinationv1.Lease{ObjectMeta: meta, Spec: coordinationv1.LeaseSpec{HolderIdentity: &c.name}}, metav1.CreateOptions{})
	cluster.Must(r.t, err)
	budget, err := admin.PolicyV1().PodDisruptionBudgets(r.Namespace).Create(r.ctx, &policyv1.PodDisruptionBudget{ObjectMeta: meta}, metav1.CreateOptions{})
	cluster.Must(r.t, err)
	leases, budgets := c.all.CoordinationV1().Leases(r.Namespace), c.all.PolicyV1().PodDisruptionBudgets(r.Namespace)
	return updater(Renewal, lease, leases.Get, leases.Update, func(l *coordinationv1.Lease) { l.Spec.RenewTime = &metav1.MicroTime{Time: time.Now()} }),
		updater(StatusUpdate, budget, budgets.Get, budgets.UpdateStatus, func(b *policyv1.PodDisruptionBudget) { b.Status.ExpectedPods++ })
}

var storedToken = regexp.MustCompile(`token=(w\d+);`)

// ledger has the conditional writes and the counts that etcd applies. Each replaces the last, so only its history shows them.
type ledger struct {
	mu      sync.Mutex
	applied map[string]int
	// counts has the values of each counter, by key.
	counts map[string][]int64
	// seen is the last revision of each key.
	seen map[string]int64
}

func (r *Run) ledgerPrefixes() []string {
	return []string{"/registry/leases/" + r.Namespace + "/", "/registry/poddisruptionbudgets/" + r.Namespace + "/", r.counterKey("")}
}

func (r *Run) startLedger() {
	r.ledger.applied, r.ledger.counts, r.ledger.seen = map[string]int{}, map[string][]int64{}, map[string]int64{}
	ctx, cancel := context.WithCancel(r.t.Context())
	r.t.Cleanup(cancel)
	for _, prefix := range r.ledgerPrefixes() {
		changes := r.cluster.Etcd.Members[0].Client.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithCreatedNotify())
		<-changes
		go func() {
			for change := range changes {
				r.ledger.mu.Lock()
				for _, e := range change.Events {
					if match := storedToken.FindSubmatch(e.GetKv().GetValue()); match != nil {
						r.ledger.applied[string(match[1])]++
					}
					key := string(e.GetKv().GetKey())
					if match := storedCount.FindSubmatch(e.GetKv().GetValue()); match != nil {
						value, _ := strconv.ParseInt(string(match[1]), 10, 64)
						r.ledger.counts[key] = append(r.ledger.counts[key], value)
					}
					r.ledger.seen[key] = e.GetKv().GetModRevision()
				}
				r.ledger.mu.Unlock()
			}
		}()
	}
}

// readLedger waits until the ledger has all that etcd has, and returns a copy.
func (r *Run) readLedger() map[string]int {
	for _, prefix := range r.ledgerPrefixes() {
		stored, err := r.cluster.Etcd.Members[0].Client.Get(r.t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
		cluster.Must(r.t, err)
		for _, kv := range stored.Kvs {
			cluster.Eventually(r.t, "etcd's history is read", func() error {
				r.ledger.mu.Lock()
				defer r.ledger.mu.Unlock()
				return cluster.Expect(r.ledger.seen[string(kv.GetKey())] >= kv.GetModRevision(), "%s is behind", kv.GetKey())
			})
		}
	}
	r.ledger.mu.Lock()
	defer r.ledger.mu.Unlock()
	return maps.Clone(r.ledger.applied)
}
