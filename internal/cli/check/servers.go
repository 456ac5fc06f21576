package check

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/server/health"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// answer is what a server told this machine.
type answer struct {
	health.Result
	err error
}

// askAll starts asking the apiservers, so that the wait for one that hangs overlaps with the other checks.
func (c *Checker) askAll(ctx context.Context, direct *health.Direct, all []*apilbv1.ServerStatus) (await func() []answer) {
	answers := make([]answer, len(all))
	var asking sync.WaitGroup
	for i, s := range all {
		if s.GetLost() == nil {
			asking.Go(func() { answers[i] = ask(ctx, direct, c.AddressMap.Apply(s.GetAddress())) })
		}
	}
	return func() []answer {
		asking.Wait()
		return answers
	}
}

// servers judges each apiserver, and returns the addresses of those that answered.
func (c *Checker) servers(direct *health.Direct, all []*apilbv1.ServerStatus, answers []answer) (answered []string) {
	for i, s := range all {
		hostPort := c.AddressMap.Apply(s.GetAddress())
		c.server(s, hostPort, direct.Proxy(hostPort), answers[i])
		if s.GetLost() == nil && answers[i].err == nil {
			answered = append(answered, hostPort)
		}
	}
	return answered
}

// ask finds a server that hangs sooner than one that is waiting for its etcd.
func ask(ctx context.Context, direct *health.Direct, hostPort string) (a answer) {
	within := func(limit time.Duration, q detector.Question) {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		if a.Result, a.err = direct.Ask(ctx, hostPort, q); a.err != nil && ctx.Err() != nil {
			a.err = fmt.Errorf("no answer in %v", limit)
		}
	}
	within(detector.Stalled, detector.Live)
	if a.err == nil {
		within(dialTimeout, detector.Ready)
	}
	return a
}

func (c *Checker) server(s *apilbv1.ServerStatus, hostPort, proxy string, a answer) {
	name := "apiserver " + hostPort + " is reachable, has an apiserver's certificate and is ready"
	if s.GetLost() != nil {
		a.err = fmt.Errorf("lost since %s: %s", s.GetSince().AsTime().Local().Format(time.DateTime), s.GetReason())
	}
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](a.err)
	switch {
	case isInvalid && invalid.Reason == x509.Expired:
		c.expect(name, a.err, Fail, "renew its certificate, as with kubeadm certs renew apiserver; or set this machine's clock")
	case trust.BadCertificate(a.err):
		c.expect(name, a.err, Fail, "if the cluster's CA has changed, bring the kubeconfig's up to date; else reissue its certificate from that CA with the name "+trust.SharedName+
			", or set the kubeconfig's tls-server-name to a name that all the apiservers have")
	case a.err != nil && s.GetDraining():
		c.expect(name, fmt.Errorf("drained, so down on purpose (%w)", a.err), Warn, "when it is back, run: apilb undrain "+s.GetName())
	case s.GetLost() != nil:
		c.expect(name, a.err, Fail, "start it; or, if it is gone for good, run: apilb forget "+s.GetName())
	case a.err != nil && proxy != "":
		c.expect(name, a.err, Fail, "it is asked through the proxy "+proxy+", from HTTPS_PROXY or the kubeconfig's proxy-url: list all the apiservers in NO_PROXY, or mend the proxy")
	case a.err != nil && s.GetHealth() == apilbv1.Health_HEALTH_HEALTHY:
		c.expect(name, a.err, Fail, "xds-server reaches it, so open the way from this machine; behind NAT, rewrite its address with --address-map")
	case a.err != nil:
		c.expect(name, a.err, Fail, "start it, or open the way to it; behind NAT, rewrite its address with --address-map")
	case a.Failure != "":
		c.expect(name, errors.New(a.Failure), Warn, "read the apiserver's log; clients avoid it until it is ready")
	case s.GetHealth() > apilbv1.Health_HEALTH_HEALTHY && !outForProblem(s):
		c.expect(name, errors.New("it is ready from here, but xds-server says: "+s.GetReason()), Warn, "look at the way from xds-server to it; clients avoid it meanwhile")
	default:
		c.expect(name, nil, Pass, "")
	}
}
