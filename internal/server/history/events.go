package history

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// An Event is named after the slot of time that its change falls in, so that all replicas together make one.
	slot = 5 * time.Second
	// maxWaiting bounds the Events that wait for the cluster to come back.
	maxWaiting   = 100
	eventTimeout = 5 * time.Second
	retryAfter   = 2 * time.Second
)

// Events records changes as Kubernetes Events.
type Events struct {
	client    kubernetes.Interface
	namespace string
	waiting   chan *apilbv1.Change
}

// NewEvents returns a recorder. The caller must call Run.
func NewEvents(client kubernetes.Interface, namespace string) *Events {
	return &Events{client: client, namespace: namespace, waiting: make(chan *apilbv1.Change, maxWaiting)}
}

// Bad reports whether a kind of change needs an operator's attention.
func Bad(kind apilbv1.ChangeKind) bool {
	return slices.Contains([]apilbv1.ChangeKind{
		apilbv1.ChangeKind_CHANGE_KIND_DEGRADED, apilbv1.ChangeKind_CHANGE_KIND_UNHEALTHY, apilbv1.ChangeKind_CHANGE_KIND_LOST,
		apilbv1.ChangeKind_CHANGE_KIND_PROBLEM, apilbv1.ChangeKind_CHANGE_KIND_DIFFERS,
	}, kind)
}

// Add never waits. With too many waiting, it drops the change.
func (e *Events) Add(c *apilbv1.Change) {
	select {
	case e.waiting <- c:
	default:
	}
}

// Run writes the Events in order, until ctx ends.
func (e *Events) Run(ctx context.Context) {
	logError := ratelog.New(ctx, "Cannot record an Event")
	var forbidden sync.Once
	var recent []*apilbv1.Change
	for {
		var c *apilbv1.Change
		select {
		case c = <-e.waiting:
		case <-ctx.Done():
			return
		}
		// A server that flaps has the same change twice in a slot, and each counts.
		recent = slices.DeleteFunc(recent, func(old *apilbv1.Change) bool { return timeOf(c).Sub(timeOf(old)) > 2*slot })
		repeat := 0
		for _, old := range recent {
			if old.GetKind() == c.GetKind() && old.GetServer() == c.GetServer() {
				repeat++
			}
		}
		recent = append(recent, c)
		err := e.create(ctx, c, repeat)
		for passing(err) && pause(ctx, retryAfter) {
			logError(err)
			err = e.create(ctx, c, repeat)
		}
		if apierrors.IsForbidden(err) {
			forbidden.Do(func() {
				klog.FromContext(ctx).Info("Changes are not recorded as Events; allow create on events", "namespace", e.namespace, "cause", err.Error())
			})
		} else if err != nil && !apierrors.IsAlreadyExists(err) {
			logError(err)
		}
	}
}

// passing reports an error that says nothing of the Event itself.
func passing(err error) bool {
	return err != nil && !apierrors.IsAlreadyExists(err) && !apierrors.IsForbidden(err) && !apierrors.IsInvalid(err) && !apierrors.IsBadRequest(err)
}

func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

func (e *Events) create(ctx context.Context, c *apilbv1.Change, repeat int) error {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	at, word := timeOf(c), Word(c.GetKind())
	create := func(seen time.Time, dryRun ...string) error {
		sum := sha256.Sum256(fmt.Append(nil, c.GetServer(), " ", repeat, " ", seen.Truncate(slot).Unix()))
		event := &corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("%s.%s.%x", c.GetCluster(), word, sum[:8])},
			InvolvedObject: corev1.ObjectReference{Kind: "APIServer", Namespace: e.namespace, Name: c.GetServer()},
			Type:           corev1.EventTypeNormal, Reason: "Server" + strings.ToUpper(word[:1]) + word[1:],
			Message: strings.TrimSuffix(fmt.Sprintf("%s %s: %s", c.GetServer(), word, c.GetCause()), ": "),
			Source:  corev1.EventSource{Component: "xds-server"}, FirstTimestamp: metav1.NewTime(at), LastTimestamp: metav1.NewTime(at), Count: 1,
		}
		if c.GetCluster() == snapshot.Etcd {
			event.InvolvedObject.Kind = "EtcdMember"
		}
		if Bad(c.GetKind()) {
			event.Type = corev1.EventTypeWarning
		}
		_, err := e.client.CoreV1().Events(e.namespace).Create(ctx, event, metav1.CreateOptions{DryRun: dryRun})
		return err
	}
	// Another replica may have seen it in the slot before. A dry run tells, with no leave to read Events.
	if earlier := at.Add(-skew); !earlier.Truncate(slot).Equal(at.Truncate(slot)) {
		pause(ctx, min(time.Until(at.Add(time.Second)), time.Second))
		if err := create(earlier, metav1.DryRunAll); apierrors.IsAlreadyExists(err) {
			return err
		}
	}
	return kube.CreateIn(ctx, e.client, e.namespace, func() error { return create(at) })
}
