package main

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/server/discovery"
)

func TestMembersReadThroughAGatewayAreNotProbed(t *testing.T) {
	for host, want := range map[string]struct{ reads, updates int }{"https://127.0.0.1:1": {1, 1}, "https://127.0.0.1:1/k8s/clusters/c-x": {3, 0}} {
		synctest.Test(t, func(t *testing.T) {
			config := &rest.Config{Host: host}
			origin, _ := trust.OriginOf(config)
			ctx, cancel := context.WithTimeout(klog.NewContext(t.Context(), logr.Discard()), 2*reexamineEvery+time.Second)
			defer cancel()
			var reads, updates int
			unlessGateway(func(ctx context.Context, update func([]discovery.Member)) {
				reads++
				update([]discovery.Member{{Address: "127.0.0.1:1"}})
				<-ctx.Done()
			}, front.Server{Config: config, Origin: origin})(ctx, func([]discovery.Member) { updates++ })
			if reads != want.reads || updates != want.updates {
				t.Errorf("%s: %d reads gave %d updates, want %+v", host, reads, updates, want)
			}
		})
	}
}
