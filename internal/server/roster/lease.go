package roster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
)

const (
	// LeaseName is that of the shared copy. It is a Lease because xds-server may write no other kind, and nobody holds it.
	LeaseName  = "apilb-roster"
	annotation = kube.Prefix + "roster"

	// The Lease is read soon while a server is lost, to learn that it was forgotten, and otherwise seldom.
	soon, seldom = 2 * time.Second, time.Minute
	syncTimeout  = 5 * time.Second
)

// ErrNotLost means that the Lease has no lost server of a name.
var ErrNotLost = errors.New("not recorded as lost")

// Share keeps the roster and the Lease merged, until ctx ends. A replica that may
// not write Leases has only its state file, and Forget cannot reach it.
func (k *Keeper) Share(ctx context.Context, client kubernetes.Interface, namespace string) {
	logError := ratelog.New(ctx, "Cannot share the list of expected apiservers, and will keep trying")
	var forbidden sync.Once
	for first := true; ctx.Err() == nil; {
		limited, cancel := context.WithTimeout(ctx, syncTimeout)
		err := edit(limited, client, namespace, func(shared Roster) (Roster, error) {
			k.learn(shared, first)
			first = false
			return k.Roster(), nil
		})
		cancel()
		next, changed := seldom, k.changed
		switch {
		case apierrors.IsForbidden(err):
			changed = nil
			forbidden.Do(func() {
				klog.FromContext(ctx).Info("Only this replica and its --state-file will remember lost apiservers; allow get, create and update on Leases",
					"namespace", namespace, "cause", err.Error())
			})
		case err != nil:
			logError(err)
			next, changed = soon, nil
		case len(k.Lost()) > 0:
			next = soon
		}
		select {
		case <-changed:
		case <-time.After(next):
		case <-ctx.Done():
		}
	}
}

// Forget has every replica stop expecting a lost server.
func Forget(ctx context.Context, client kubernetes.Interface, namespace, name string) error {
	return edit(ctx, client, namespace, func(r Roster) (Roster, error) {
		e := r[name]
		if e.Stage == Member {
			return nil, fmt.Errorf("%s is %w in Lease %s/%s", name, ErrNotLost, namespace, LeaseName)
		}
		e.Stage, e.Cause = Removed, "forgotten by an operator"
		r[name] = e
		return r, nil
	})
}

// edit writes the Lease only if change has changed it. It never overwrites a roster that it cannot read.
func edit(ctx context.Context, client kubernetes.Interface, namespace string, change func(Roster) (Roster, error)) error {
	leases := client.CoordinationV1().Leases(namespace)
	raced := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	return retry.OnError(retry.DefaultBackoff, raced, func() error {
		l, err := leases.Get(ctx, LeaseName, metav1.GetOptions{})
		missing := apierrors.IsNotFound(err)
		if missing {
			l = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: LeaseName, Labels: map[string]string{"app.kubernetes.io/name": "apilb"}}}
		} else if err != nil {
			return err
		}
		r, err := Parse([]byte(l.Annotations[annotation]))
		if err != nil {
			return fmt.Errorf("the annotation of Lease %s/%s: %w; delete the Lease, and xds-server makes it again", namespace, LeaseName, err)
		}
		before := string(r.Marshal())
		if r, err = change(r); err != nil || string(r.Marshal()) == before {
			return err
		}
		metav1.SetMetaDataAnnotation(&l.ObjectMeta, annotation, string(r.Marshal()))
		if !missing {
			_, err = leases.Update(ctx, l, metav1.UpdateOptions{})
			return err
		}
		return kube.CreateIn(ctx, client, namespace, func() error {
			_, err := leases.Create(ctx, l, metav1.CreateOptions{})
			return err
		})
	})
}
