package traffic

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// inform runs client-go's own reflector, the part of an informer that lists and watches.
func (c *Client) inform(ctx context.Context) {
	const selector = "metadata.name=" + stampName
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			o.FieldSelector = selector
			return c.configMaps.List(ctx, o)
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			o.FieldSelector = selector
			c.mu.Lock()
			c.record.Watches = append(c.record.Watches, time.Now())
			c.mu.Unlock()
			return c.configMaps.Watch(ctx, o)
		},
	}
	reflector := cache.NewReflector(cache.ToListWatcherWithWatchListSemantics(source, store{c}), &corev1.ConfigMap{}, store{c}, 0)
	reflector.RunWithContext(klog.NewContext(ctx, logr.Discard()))
}

// store records what the reflector puts in it.
type store struct{ client *Client }

func (s store) saw(object any, list bool) error {
	e := Event{At: time.Now(), List: list}
	e.Stamp, e.Stamped = parseStamp(object.(*corev1.ConfigMap))
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.client.record.Events = append(s.client.record.Events, e)
	return nil
}

func (s store) Add(object any) error                  { return s.saw(object, false) }
func (s store) Update(object any) error               { return s.saw(object, false) }
func (s store) Delete(object any) error               { return s.saw(object, false) }
func (store) Resync() error                           { return nil }
func (s store) IsWatchListSemanticsUnSupported() bool { return s.client.mix.ClassicList }

func (s store) Replace(objects []any, _ string) error {
	if len(objects) == 0 {
		return s.saw(&corev1.ConfigMap{}, true)
	}
	return s.saw(objects[0], true)
}
