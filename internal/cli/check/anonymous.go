package check

import (
	"context"
	"fmt"
	"net/http"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/program/quickest"
	"github.com/apilb/apilb/internal/server/health"
)

// anonymous asks as a sidecar does, which has no credentials.
func (c *Checker) anonymous(ctx context.Context, addresses []string) {
	direct, err := health.NewDirect(rest.AnonymousClientConfig(c.Config))
	if err != nil {
		return // That has been reported.
	}
	// The first answer stands for all, so that a server that hangs holds nothing up.
	code, _ := quickest.Answer(ctx, dialTimeout, addresses, func(ctx context.Context, hostPort string) (int, error) {
		resp, err := direct.Get(ctx, hostPort, readyz.Path(detector.Live))
		if err != nil {
			return 0, err
		}
		resp.Body.Close()
		return resp.StatusCode, nil
	})
	switch code {
	case 0:
		return
	case http.StatusUnauthorized, http.StatusForbidden:
		err = fmt.Errorf("it answers %d to an anonymous request, so only xds-server can tell a sidecar that a server is unready or has lost etcd", code)
	}
	c.expect("sidecars may ask /readyz", err, Warn,
		"allow anonymous requests for that path alone, with anonymous.conditions in the apiservers' --authentication-config; with no sidecars, ignore this")
}
