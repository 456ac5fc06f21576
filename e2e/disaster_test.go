package e2e

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/e2e/cluster"
)

var configMapResource = corev1.SchemeGroupVersion.WithResource("configmaps")

func createConfigMap(t *testing.T, s *cluster.APIServer, namespace, name string) {
	t.Helper()
	must(s.Admin.CoreV1().ConfigMaps(namespace).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(t)
}

func TestCachedReadsOutliveEtcd(t *testing.T) {
	c := shared(t)
	namespace := c.Namespace(t)
	createConfigMap(t, c.Servers[0], namespace, "kept")
	for _, s := range c.Servers {
		must(s.Admin.CoreV1().ConfigMaps(namespace).List(t.Context(), metav1.ListOptions{}))(t)
	}
	defer c.Etcd.Members[0].Hang()()
	var informers []*informer
	for _, lb := range inEveryMode(t, c, nil) {
		informers = append(informers, inform(t, lb.Config(), configMapResource, namespace, true))
	}
	clients := withRoundRobin(c, inEveryMode(t, c, nil), c.Config(c.Servers[0].Address))
	delete(clients, roundRobin)
	ctx, cancel := context.WithTimeout(t.Context(), cluster.Patience/2)
	defer cancel()
	playRounds(t, clients, func(_ string, client kubernetes.Interface) error {
		list, err := client.CoreV1().ConfigMaps(namespace).List(ctx, metav1.ListOptions{ResourceVersion: "0"})
		if err != nil {
			return err
		}
		return cluster.Expect(len(list.Items) == 1, "got %v", list.Items)
	})
	for _, i := range informers {
		i.await(t, namespace+"/kept")
	}
}

func TestClientsRecoverFromARestoreOfEtcd(t *testing.T) {
	c := cluster.Start(t, 2)
	ctx, namespace := t.Context(), c.Namespace(t)
	createConfigMap(t, c.Servers[0], namespace, "kept")
	restore := c.Backup(t)
	// etcd will not get this far again while the test lasts.
	for i := range 5000 {
		must(c.Etcd.Members[0].Client.Put(ctx, "filler", fmt.Sprint(i)))(t)
	}
	createConfigMap(t, c.Servers[0], namespace, "lost")
	var informers []*informer
	// These keep no informer, which would tell them.
	readers := inEveryMode(t, c, nil)
	read := func(name string) error {
		for _, lb := range readers {
			if _, err := clientFor(lb.Config()).CoreV1().ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{ResourceVersion: "0"}); err != nil {
				return err
			}
		}
		return nil
	}
	for _, classic := range []bool{true, false} {
		for _, lb := range inEveryMode(t, c, nil) {
			informers = append(informers, inform(t, lb.Config(), configMapResource, namespace, classic))
			informers[len(informers)-1].await(t, namespace+"/kept", namespace+"/lost")
		}
	}
	cluster.Must(t, errors.Join(read("lost"), read("kept")))

	restore()
	createConfigMap(t, c.Servers[0], namespace, "new")
	for _, i := range informers {
		i.await(t, namespace+"/kept", namespace+"/new")
	}
	// A floor that no cache can reach would have each read hedged, or sent twice.
	cluster.Must(t, read("kept"))
	for name, lb := range readers {
		configMaps, before := clientFor(lb.Config()).CoreV1().ConfigMaps(namespace), requests(lb)
		for range rounds {
			must(configMaps.Get(ctx, "kept", metav1.GetOptions{ResourceVersion: "0"}))(t)
		}
		if sent := requests(lb) - before; sent > rounds*110/100 {
			t.Errorf("%s: %d requests for %d reads", name, sent, rounds)
		}
	}
}
