// Witness is a program for the guest's pods: plain client-go with in-cluster config. It reads and watches
// the ConfigMap "stamp", and reports each result as a line, so that the test can time them by its own clock.
//
// With no argument it reads once, and ends. Otherwise it takes its name, and the address to report to.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

const (
	readEvery   = 500 * time.Millisecond
	readTimeout = 5 * time.Second
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	namespace, err := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
	if err != nil {
		return err
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return err
	}
	config.QPS = -1
	if len(args) > 0 {
		config.UserAgent = args[0]
	}
	client, err := coreclient.NewForConfig(config)
	if err != nil {
		return err
	}
	read := func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		_, err := client.ConfigMaps(string(namespace)).Get(ctx, "stamp", metav1.GetOptions{})
		return err
	}
	if len(args) < 2 {
		return read(time.Minute)
	}

	test, err := net.Dial("tcp", args[1])
	if err != nil {
		return err
	}
	saw := func(object any) { fmt.Fprintln(test, "saw", object.(*corev1.ConfigMap).Data["number"]) }
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client.RESTClient(), "configmaps", string(namespace), fields.OneTermEqualSelector("metadata.name", "stamp")),
		ObjectType:    &corev1.ConfigMap{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: saw, UpdateFunc: func(_, object any) { saw(object) }},
	})
	go informer.RunWithContext(context.Background())
	// A read that stalls does not delay the next.
	for range time.Tick(readEvery) {
		go func() {
			start := time.Now()
			if err := read(readTimeout); err != nil {
				fmt.Fprintf(test, "failed %q\n", err)
			} else {
				fmt.Fprintln(test, "read", time.Since(start))
			}
		}()
	}
	return nil
}
