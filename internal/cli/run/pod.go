package run

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/cli/run/incluster"
	"github.com/apilb/apilb/internal/cli/run/lend"
)

// firstRequestTime is long enough for an operator to start. One that has asked for nothing by then most likely has a way of its own.
const firstRequestTime = 30 * time.Second

// redirectInCluster keeps a command in a pod from going round the gateway. Call done when the command has ended.
func (o *Options) redirectInCluster(ctx context.Context, child *exec.Cmd, program string, g *lend.Gateway) (done func(), err error) {
	// These programs prefer $KUBECONFIG.
	if _, known := dialects[program]; known || !incluster.Available() {
		return func() {}, nil
	}
	url, err := g.ListenInCluster(ctx)
	if err != nil {
		return nil, err
	}
	unused := time.AfterFunc(firstRequestTime, func() {
		if !g.Used() {
			fmt.Fprintf(o.Stderr, "apilb: %s has sent nothing through the balancer in %s. It bypasses it if it dials kubernetes.default.svc by name, "+
				"as kopf does without the Python package kubernetes.\n", program, firstRequestTime)
		}
	})
	var once sync.Once
	view, err := incluster.NewView(ctx, g.CA, func(err error) {
		once.Do(func() { fmt.Fprintf(o.Stderr, "apilb: the ca.crt of %s cannot follow the pod's: %v\n", program, err) })
	})
	if err != nil {
		fmt.Fprintf(o.Stderr, "apilb: cannot give %s a ca.crt of its own (%v), so it runs without $%s and must read $KUBECONFIG. "+
			"If it knows only in-cluster config, use apilb inject instead.\n", program, err, incluster.HostVariable)
		incluster.Hide(child)
		return func() { unused.Stop() }, nil
	}
	view.Redirect(child, strings.TrimPrefix(url, "https://"))
	return func() { unused.Stop(); view.Close() }, nil
}
