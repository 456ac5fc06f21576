package e2e

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

var kinds = flag.Int("kinds", 3, "how many custom resources are watched in each affinity mode")

// define makes a resource that no server has been asked for, and removes it after the test.
func define(t *testing.T, c *cluster.Cluster, edit func([]byte) []byte) schema.GroupVersionResource {
	t.Helper()
	group := c.Namespace(t) + ".example.com"
	definition := traffic.Definition(group)
	if edit != nil {
		definition = edit(definition)
	}
	cluster.Must(t, c.Servers[0].Admin.Discovery().RESTClient().Post().AbsPath(traffic.Definitions).
		SetHeader("Content-Type", "application/json").Body(definition).Do(t.Context()).Error())
	t.Cleanup(func() {
		must(c.Etcd.Members[0].Client.Delete(context.Background(), "/registry/apiextensions.k8s.io/customresourcedefinitions/things."+group))(t)
	})
	for _, s := range c.Servers {
		cluster.Eventually(t, s.Name+" knows of it", func() error {
			return s.Admin.Discovery().RESTClient().Get().AbsPath("/apis", group, "v1").Do(t.Context()).Error()
		})
	}
	return schema.GroupVersionResource{Group: group, Version: "v1", Resource: "things"}
}

func thing(resource schema.GroupVersionResource, name string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"apiVersion": resource.GroupVersion().String(), "kind": "Thing", "metadata": map[string]any{"name": name}}}
}

// informer is client-go's reflector, with a store that counts its lists.
type informer struct {
	cache.Store
	*cache.Reflector
	classic bool
	lists   atomic.Int64
}

func (i *informer) IsWatchListSemanticsUnSupported() bool { return i.classic }

func (i *informer) Replace(objects []any, version string) error {
	defer i.lists.Add(1)
	return i.Store.Replace(objects, version)
}

func inform(t *testing.T, config *rest.Config, resource schema.GroupVersionResource, namespace string, classic bool) *informer {
	objects := dynamic.NewForConfigOrDie(config).Resource(resource).Namespace(namespace)
	i := &informer{Store: cache.NewStore(cache.MetaNamespaceKeyFunc), classic: classic}
	i.Reflector = cache.NewReflector(cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc:  func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) { return objects.List(ctx, o) },
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) { return objects.Watch(ctx, o) },
	}, i), &unstructured.Unstructured{}, i, 0)
	go i.RunWithContext(t.Context())
	return i
}

// await waits until the informer has listed, and has exactly these keys.
func (i *informer) await(t *testing.T, keys ...string) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprint("an informer has ", keys), func() error {
		got := i.ListKeys()
		slices.Sort(got)
		return cluster.Expect(i.lists.Load() > 0 && slices.Equal(got, keys), "it has %v", got)
	})
}

func TestACustomResourcesWatchMovesToAServerThatNeverServedIt(t *testing.T) {
	c := shared(t)
	informers := map[schema.GroupVersionResource]*informer{}
	for _, lb := range inEveryMode(t, c, nil) {
		for range *kinds {
			resource := define(t, c, nil)
			// The 429 of a cache that is starting would have the list repeated on the others, and start theirs by chance.
			must(dynamic.NewForConfigOrDie(c.Config(c.Servers[0].Address)).Resource(resource).List(t.Context(), metav1.ListOptions{}))(t)
			informers[resource] = inform(t, lb.Config(), resource, "", len(informers)%2 == 0)
		}
	}
	var names []string
	lose := func(lost, next *cluster.APIServer) {
		// Any write puts the start of a new cache past the watches.
		must(c.Etcd.Members[0].Client.Put(t.Context(), "any", ""))(t)
		lost.Kill()
		names = append(names, next.Name)
		for resource := range informers {
			must(dynamic.NewForConfigOrDie(c.Config(next.Address)).Resource(resource).Create(t.Context(), thing(resource, next.Name), metav1.CreateOptions{}))(t)
		}
		relisted := 0
		for _, i := range informers {
			i.await(t, slices.Sorted(slices.Values(names))...)
			if i.lists.Swap(1) > 1 {
				relisted++
			}
		}
		if relisted > 0 {
			t.Fatalf("%d of %d informers relisted when %s was lost", relisted, len(informers), lost.Name)
		}
	}
	for _, i := range informers {
		i.await(t)
	}
	lose(c.Servers[0], c.Servers[1])

	// A restart leaves a server cold again, and the watches must get past its new caches by themselves.
	restarted := must(c.Etcd.Members[0].Client.Put(t.Context(), "any", ""))(t).Header.GetRevision()
	c.Heal(t)
	for _, i := range informers {
		cluster.Eventually(t, "the watch is past the restart", func() error {
			at, _ := strconv.ParseInt(i.LastSyncResourceVersion(), 10, 64)
			return cluster.Expect(at > restarted, "it is at %d, and etcd was at %d", at, restarted)
		})
	}
	c.Servers[2].Kill()
	lose(c.Servers[1], c.Servers[0])
}
