package nodeproxy

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/files/trustbundle"
	"github.com/apilb/apilb/internal/nodeproxy/serviceaccount"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/program/ratelog"
)

// keepBundle writes the trust bundle, if there is to be one, and keeps it current until stop is called.
func (c Config) keepBundle(ctx context.Context, authority *servingca.Authority) (stop func(), err error) {
	if c.TrustBundle == "" {
		return func() {}, nil
	}
	if sameFile(c.TrustBundle, filepath.Join(c.ServingDir, "ca.crt")) {
		return nil, fmt.Errorf("--trust-bundle: %s is the proxy's own CA: name another file", c.TrustBundle)
	}
	bundle := trustbundle.Bundle{Path: c.TrustBundle, Own: authority.CA(), ClusterFile: c.CAFile}
	if err = os.MkdirAll(filepath.Dir(bundle.Path), 0o755); err == nil { //nolint:gosec // Callers read the bundle.
		err = bundle.Write()
	}
	if err != nil {
		return nil, fmt.Errorf("--trust-bundle: %w", err)
	}
	account := serviceaccount.Mirror{From: c.ServiceAccountDir, To: filepath.Dir(bundle.Path)}
	if account.From != "" {
		if err := account.Copy(); err != nil {
			return nil, fmt.Errorf("--service-account-dir: %w", err)
		}
	}
	ctx, cancel := context.WithCancel(klog.NewContext(ctx, c.Log))
	var following sync.WaitGroup
	if account.From != "" {
		following.Go(func() { account.Follow(ctx, ratelog.New(ctx, "Cannot copy the ServiceAccount's files")) })
	}
	following.Go(func() { bundle.Follow(ctx, ratelog.New(ctx, "Cannot update the trust bundle")) })
	return func() { cancel(); following.Wait() }, nil
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
