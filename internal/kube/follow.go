package kube

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// ListWatcher is a typed client for one resource.
type ListWatcher[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Follower calls OnChange with all the objects that match, once they are first
// known and after each change.
type Follower[T runtime.Object] struct {
	Fields, Labels string
	// Trim, if set, drops what is not needed from an object before it is stored.
	Trim     func(T)
	OnChange func([]T)
	// OnError gets each failure to list, with its remedy.
	OnError func(error)
}

// Follow runs a follower until ctx ends. Its retries come at least every two
// seconds, where an informer's would back off to a minute, so that the control
// plane is back as soon as the cluster is. Each lists at version 0, so the
// client should be a balanced one, whose reads do not go back in time.
func Follow[T, L runtime.Object](ctx context.Context, client ListWatcher[L], f Follower[T]) {
	selected := func(o metav1.ListOptions) metav1.ListOptions {
		o.FieldSelector, o.LabelSelector = f.Fields, f.Labels
		return o
	}
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return client.List(ctx, selected(o))
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			w, err := client.Watch(ctx, selected(o))
			if err != nil {
				// Hiding the cause leaves the retry to the loop below.
				return nil, fmt.Errorf("watch: %s", err.Error())
			}
			return w, nil
		},
	}
	s := cache.NewUndeltaStore(func(objects []any) {
		all := make([]T, len(objects))
		for i, object := range objects {
			all[i] = object.(T)
		}
		f.OnChange(all)
	}, func(object any) (string, error) {
		// This store takes no transform, but asks for each object's key once, as it arrives.
		if f.Trim != nil {
			f.Trim(object.(T))
		}
		return cache.MetaNamespaceKeyFunc(object)
	})
	// The reflector would log each error again.
	quiet := klog.NewContext(ctx, klog.FromContext(ctx).V(4))
	wait.JitterUntilWithContext(quiet, func(ctx context.Context) {
		// An old reflector would list at the last version that it saw. After a restore of etcd no
		// server has that, and client-go would take most of a minute to give up on it.
		reflector := cache.NewReflector(source, *new(T), s, 0)
		if err := reflector.ListAndWatchWithContext(ctx); err != nil && ctx.Err() == nil {
			f.OnError(Diagnose(err))
		}
	}, time.Second, 1, true)
}
