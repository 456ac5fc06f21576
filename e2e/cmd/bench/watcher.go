package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	// watchedObjects is how many ConfigMaps the watches are spread over.
	watchedObjects = 20
	// changedKey is in the data of an object that has changed.
	changedKey = "changed"
)

func watchedName(n int) string { return fmt.Sprint("watched-", n%watchedObjects) }

// watchCounts is how far a client's watches have come.
type watchCounts struct {
	// Opened and Delivered count each watcher once: at its first answer, and when it sees its object changed.
	Opened, Delivered         int
	LastOpened, LastDelivered time.Time
	// Restarts counts the watches after each watcher's first, and Relists the answers of "too old".
	Restarts, Relists int
}

// watchers does for many objects what reflectors do, without their stores and goroutines.
type watchers struct {
	configMaps coreclient.ConfigMapInterface
	// opening has a place for each watch that may await its answer.
	opening chan struct{}

	mu     sync.Mutex
	counts watchCounts
}

func (w *watchers) count(change func(*watchCounts)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change(&w.counts)
}

func (w *watchers) read() watchCounts {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.counts
}

// watcher follows one object.
type watcher struct {
	all               *watchers
	selector, version string
	opened, delivered bool
}

// follow watches from a version until ctx ends. It opens at most one watch a second.
func (w *watchers) follow(ctx context.Context, name, version string) {
	one := &watcher{all: w, selector: "metadata.name=" + name, version: version}
	for {
		started := time.Now()
		err := one.watch(ctx)
		if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) {
			one.relist(ctx)
		}
		if !sleepUntil(ctx, started.Add(time.Second)) {
			return
		}
		w.count(func(c *watchCounts) { c.Restarts++ })
	}
}

func (w *watcher) watch(ctx context.Context) error {
	w.all.opening <- struct{}{}
	events, err := w.all.configMaps.Watch(ctx, metav1.ListOptions{
		FieldSelector: w.selector, ResourceVersion: w.version, AllowWatchBookmarks: true, TimeoutSeconds: new(int64(450)),
	})
	<-w.all.opening
	if err != nil {
		return err
	}
	defer events.Stop()
	if !w.opened {
		w.opened = true
		w.all.count(func(c *watchCounts) { c.Opened, c.LastOpened = c.Opened+1, time.Now() })
	}
	for event := range events.ResultChan() {
		if event.Type == watch.Error {
			return apierrors.FromObject(event.Object)
		}
		w.saw(event.Object.(*corev1.ConfigMap))
	}
	return nil
}

// relist keeps the old version if it fails, so that the next watch leads here again.
func (w *watcher) relist(ctx context.Context) {
	w.all.count(func(c *watchCounts) { c.Relists++ })
	list, err := w.all.configMaps.List(ctx, metav1.ListOptions{FieldSelector: w.selector})
	if err != nil {
		return
	}
	for i := range list.Items {
		w.saw(&list.Items[i])
	}
	w.version = list.ResourceVersion
}

func (w *watcher) saw(object *corev1.ConfigMap) {
	w.version = object.ResourceVersion
	if object.Data[changedKey] != "" && !w.delivered {
		w.delivered = true
		w.all.count(func(c *watchCounts) { c.Delivered, c.LastDelivered = c.Delivered+1, time.Now() })
	}
}
