package main

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/webhook"
)

func calmScenarios() []scenario {
	return []scenario{
		{"drain-writes", "writes", func(b *bench) { drainWrites(b, false) }},
		{"drain-writes-watching", "writes", func(b *bench) { drainWrites(b, true) }},
	}
}

// drainWrites drains the server of clients whose creates wait for a webhook. If they
// are watching, each one's connection also carries two events a second.
func drainWrites(b *bench, watching bool) {
	f := newField(b, lineUp{names: []string{plain, envoySidecar, proxy, reading, balanced}})
	namespace := webhook.Slow(b, f.c)
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	configMaps := f.c.Servers[1].Admin.CoreV1().ConfigMaps(namespace)
	cluster.Value(configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "stamp"}}, metav1.CreateOptions{}))(b)
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		_, _ = configMaps.Patch(ctx, "stamp", types.MergePatchType, fmt.Appendf(nil, `{"data":{"at":"%d"}}`, time.Now().UnixNano()), metav1.PatchOptions{})
	}, time.Second/2)

	writers := map[string]*webhook.Writers{}
	for _, name := range f.names {
		config := f.contender(name)
		var clients []kubernetes.Interface
		for n := range 20 {
			// Every third client prefers the first server.
			clients = append(clients, kubernetes.NewForConfigOrDie(config(3*n)))
			if watching {
				go informers.NewSharedInformerFactoryWithOptions(clients[n], 0, informers.WithNamespace(namespace)).Core().V1().ConfigMaps().Informer().RunWithContext(ctx)
			}
		}
		writers[name] = webhook.Write(b, namespace, clients...)
	}
	cluster.Sleep(b, 2*webhook.Delay)
	began := time.Now()
	f.c.Operate(b, f.x, "drain", f.c.Servers[0].Advertised, "--wait").OK(b)
	took := time.Since(began)

	made, cut := map[string]float64{}, map[string]float64{}
	for name, w := range writers {
		cut[name] = float64(len(w.Stop()))
		made[name] = float64(w.Done.Load())
	}
	b.add("writes", made, nil)
	b.add("writes cut", cut, limits{reading: 0, balanced: 0})
	b.note("until the server is empty, s", took.Seconds())
}
