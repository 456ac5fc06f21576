// Package e2e tests apilb against real programs. No test here asserts on speed: that is for make bench.
package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"testing"

	"github.com/go-logr/logr"
	clientfeatures "k8s.io/client-go/features"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/sandbox"
)

var (
	fetchAll = flag.Bool("fetch-all", true, "also fetch or build the programs that only a few tests need")

	sharedCluster *cluster.Cluster
	// whole lasts as long as all the tests.
	whole cluster.T
)

func TestMain(m *testing.M) {
	flag.Parse()
	klog.SetLogger(logr.Discard())
	if err := prepare(); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
	code := 1
	cluster.Main(func(t cluster.T) {
		whole = t
		// Ctrl-C ends the tests at once, and what they started dies with them.
		defer context.AfterFunc(t.Context(), func() { os.Exit(130) })()
		code = m.Run()
		if code != 0 {
			t.Errorf("the cluster's logs follow")
		}
	})
	os.Exit(code)
}

// prepare does all that needs the network, and then leaves it behind.
func prepare() error {
	if err := os.Setenv("KUBE_FEATURE_"+string(clientfeatures.ClientsAllowCBOR), "true"); err != nil {
		return err
	}
	if !sandbox.Inside() {
		if err := programs.Require(programs.APIServer, programs.Kubectl, programs.Etcd, programs.Envoy, programs.Prometheus, programs.XDSServer, programs.APILB, programs.APILBProxy); err != nil {
			return err
		}
		if *fetchAll {
			fetchTheRest()
		}
	}
	if err := sandbox.Enter(); err != nil {
		fmt.Fprintln(os.Stderr, "warning:", err)
	}
	return nil
}

// fetchTheRest gets what only a few tests need. Without one of these, only those tests fail.
func fetchTheRest() {
	names := []programs.Name{
		programs.PreviousAPIServer, programs.ControllerManager, programs.Scheduler, programs.KubeProxy, programs.Python, programs.Helm, programs.Chromium,
		programs.Fabric8, programs.Java, programs.JavaScript, programs.Kopf,
	}
	for _, release := range programs.Releases {
		names = append(names, programs.APILB.Of(release), programs.XDSServer.Of(release))
	}
	errs := []error{programs.FetchModules()}
	for _, name := range names {
		errs = append(errs, programs.Require(name))
	}
	if err := errors.Join(errs...); err != nil {
		fmt.Fprintln(os.Stderr, "warning:", err)
	}
}

// shared returns three healthy apiservers. Tests take turns on them, and need not clean up their faults.
func shared(t *testing.T) *cluster.Cluster {
	t.Helper()
	if sharedCluster == nil {
		sharedCluster = cluster.Start(cluster.OwnedBy(whole, t), 3)
	}
	sharedCluster.Heal(t)
	return sharedCluster
}

// on returns a balancer that prefers the servers in the given order. With a nil x it has a fixed list.
func on(t *testing.T, c *cluster.Cluster, x *cluster.XDS, prefer ...*cluster.APIServer) *clientlb.Balancer {
	t.Helper()
	return cluster.Balance(t, c.Config(c.Servers[0].Address), optionsOn(c, x, prefer...))
}

func optionsOn(c *cluster.Cluster, x *cluster.XDS, prefer ...*cluster.APIServer) clientlb.Options {
	if x == nil {
		return clientlb.Options{Servers: c.URLs(), ID: c.IDFor(0, false, prefer...)}
	}
	return clientlb.Options{Bootstrap: x.Bootstrap, ID: c.IDFor(0, true, prefer...)}
}

func clientFor(config *rest.Config) *kubernetes.Clientset {
	return kubernetes.NewForConfigOrDie(config)
}

// must is for a call that returns a value: must(f())(t).
func must[V any](value V, err error) func(cluster.T) V { return cluster.Value(value, err) }

var contains = cluster.Contains
