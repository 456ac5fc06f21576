// Package writeback keeps the kubernetes Service's Endpoints and EndpointSlice
// equal to the healthy apiservers, in a cluster whose own reconciler is off.
package writeback

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/pkg/snapshot"
)

const (
	// LeaseName is the Lease through which the writer is elected.
	LeaseName = "apilb-writeback"
	// The election is brisk, since the writer may share a machine with the server that died.
	leaseDuration, renewDeadline, retryPeriod = 5 * time.Second, 3 * time.Second, time.Second
	// checkEvery is how often the objects are compared when nothing has changed.
	checkEvery = 2 * time.Second
	// standBack is how long the writer waits after an apiserver has overwritten it.
	standBack = 10 * time.Minute
)

var errReconciler = errors.New("a kube-apiserver is writing the kubernetes Service's endpoints too: " +
	"set --endpoint-reconciler-type=none on every apiserver, or turn off --write-endpoints")

// Writer writes while it is the elected one. It is safe for concurrent use.
type Writer struct {
	client    kubernetes.Interface
	namespace string
	wake      chan struct{}
	// until is when standing back ends, in Unix nanoseconds.
	until  atomic.Int64
	latest atomic.Pointer[snapshot.Snapshot]
}

// New returns a writer whose election is held in the namespace.
func New(client kubernetes.Interface, namespace string) *Writer {
	return &Writer{client: client, namespace: namespace, wake: make(chan struct{}, 1)}
}

// Set takes the newest snapshot. It does not wait.
func (w *Writer) Set(s snapshot.Snapshot) {
	w.latest.Store(&s)
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// StandingBack reports whether the writer has stopped for an apiserver.
func (w *Writer) StandingBack() bool { return time.Now().UnixNano() < w.until.Load() }

// Run stands for election until ctx ends.
func (w *Writer) Run(ctx context.Context) {
	host, _ := os.Hostname()
	lock := &creatingLock{client: w.client, namespace: w.namespace, Interface: &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: w.namespace, Name: LeaseName},
		Client:     w.client.CoordinationV1(),
		LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + string(uuid.NewUUID())},
	}}
	for ctx.Err() == nil {
		leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
			Lock: lock, LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod, ReleaseOnCancel: true,
			Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: w.lead, OnStoppedLeading: func() {}},
		})
	}
}

type creatingLock struct {
	resourcelock.Interface
	client    kubernetes.Interface
	namespace string
}

func (l *creatingLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return kube.CreateIn(ctx, l.client, l.namespace, func() error { return l.Interface.Create(ctx, record) })
}

func (w *Writer) lead(ctx context.Context) {
	logError := ratelog.New(ctx, "Cannot write the kubernetes Service's endpoints")
	r := &reconciler{client: w.client}
	for ctx.Err() == nil {
		wait := checkEvery
		if latest := w.latest.Load(); latest != nil && !w.StandingBack() {
			if err := r.reconcile(ctx, latest.Members); errors.Is(err, errReconciler) {
				klog.FromContext(ctx).Error(err, "Standing back", "for", standBack.String())
				w.until.Store(time.Now().Add(standBack).UnixNano())
				r = &reconciler{client: w.client}
			} else if err != nil {
				logError(err)
				wait /= 10
			}
		}
		select {
		case <-w.wake:
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
}
