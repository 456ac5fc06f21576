package check

import (
	"context"
	"fmt"
	"net/http"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/server/health"
)

// anonymous asks as a sidecar does, which has no credentials.
func (c *Checker) anonymous(ctx context.Context, addresses []string) {
	direct, err := health.NewDirect(rest.AnonymousClientConfig(c.Config))
	if err != nil {
		return // That has been reported.
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	// The first answer stands for all, so that a server that hangs holds nothing up.
	answers := make(chan int, len(addresses))
	for _, hostPort := range addresses {
		go func() {
			code := 0
			if resp, err := direct.Get(ctx, hostPort, readyz.Path(detector.Live)); err == nil {
				resp.Body.Close()
				code = resp.StatusCode
			}
			answers <- code
		}()
	}
	for range addresses {
		switch code := <-answers; code {
		case 0:
			continue
		case http.StatusUnauthorized, http.StatusForbidden:
			err = fmt.Errorf("it answers %d to an anonymous request, so only xds-server can tell a sidecar that a server is unready or has lost etcd", code)
		}
		c.expect("sidecars may ask /readyz", err, Warn,
			"allow anonymous requests for that path alone, with anonymous.conditions in the apiservers' --authentication-config; with no sidecars, ignore this")
		return
	}
}
