package lease

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/internal/server/discovery"
)

// Source follows the members whose Leases are live.
func Source(client kubernetes.Interface, namespace string, role Role) discovery.Source {
	return func(ctx context.Context, update func([]discovery.Member)) {
		var t tracker
		invalid := ratelog.New(ctx, "Ignoring an invalid Lease")
		kube.Follow(ctx, client.CoordinationV1().Leases(namespace), kube.Follower[*coordinationv1.Lease]{
			Labels:  roleLabel + "=" + string(role),
			OnError: ratelog.New(ctx, "Cannot read the Leases in namespace "+namespace),
			OnChange: func(all []*coordinationv1.Lease) {
				var members []discovery.Member
				for _, l := range t.live(all, time.Now()) {
					if m, err := Parse(l); err != nil {
						invalid(err)
					} else {
						members = append(members, m)
					}
				}
				update(members)
			},
		})
	}
}

// tracker measures expiry by when this process saw each Lease change, and never
// by the time that its writer put in it. A Lease's age grows only while others
// are being renewed, so none expires because etcd or this process was away.
type tracker struct {
	seen    map[string]sighting
	renewed time.Time
}

type sighting struct {
	version string
	age     time.Duration
}

func (t *tracker) live(leases []*coordinationv1.Lease, now time.Time) []*coordinationv1.Lease {
	// A longer gap than a renewal and a bit was an outage.
	elapsed := min(now.Sub(t.renewed), renewEvery+time.Second)
	t.renewed = now
	seen := make(map[string]sighting, len(leases))
	var live []*coordinationv1.Lease
	for _, l := range leases {
		s := t.seen[l.Name]
		s.age += elapsed
		if s.version != l.ResourceVersion {
			s = sighting{version: l.ResourceVersion}
		}
		seen[l.Name] = s
		if s.age <= durationOf(l) {
			live = append(live, l)
		}
	}
	t.seen = seen
	return live
}

func durationOf(l *coordinationv1.Lease) time.Duration {
	return min(max(time.Duration(ptr.Deref(l.Spec.LeaseDurationSeconds, 0))*time.Second, Duration), 10*time.Minute)
}
