// Package front tells whether a config's server is an apiserver or a gateway.
//
// A gateway ends TLS itself, and may forbid, record or translate what passes. Its CA file may well
// hold the cluster's CA, and that CA may have signed its certificate, so it is not enough that the
// apiservers can be verified. Addresses that the user did not ask for are used only on evidence that
// the config's own server is one of them, or passes TLS through to them. Nothing here sends a credential.
package front

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/program/quickest"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/snapshot"
)

// timeout bounds each step of an examination.
const timeout = 2 * time.Second

// Kind is what stands at a config's server.
type Kind string

const (
	// Unknown means that there is no evidence either way.
	Unknown Kind = ""
	// APIServer is an apiserver, or a load balancer that passes TLS through to the apiservers.
	APIServer Kind = "apiserver"
	// Gateway is anything else.
	Gateway Kind = "gateway"
)

// Server is a config's own server.
type Server struct {
	Config     *rest.Config
	Origin     trust.Origin
	AddressMap address.Map
	// XDS, if it has servers, is asked for the apiservers that the cluster has lost.
	XDS bootstrap.Config
}

// Examine compares the server with the cluster's members. The error means that the kind is unknown because the server does not answer.
func (s Server) Examine(ctx context.Context, members []snapshot.Member) (Kind, error) {
	var addresses []string
	for _, m := range members {
		addresses = append(addresses, s.AddressMap.Apply(m.Address))
	}
	switch {
	case s.Origin.Prefix != "":
		// Even if an apiserver serves the prefix, another cluster or workspace is behind it.
		return Gateway, nil
	case slices.Contains(addresses, s.Origin.HostPort), s.isKubernetesService():
		return APIServer, nil
	}
	// A member that hangs is known from the lists long before its handshake times out.
	kind, err := Unknown, error(nil)
	if anyOf(ctx, func(ctx context.Context) bool { return s.isListed(ctx, addresses) }, func(ctx context.Context) bool {
		kind, err = s.ask(ctx, addresses)
		return kind == APIServer
	}) {
		return APIServer, nil
	}
	return kind, err
}

// ask goes by the server's certificate, or by kubeadm's word if the server is down.
func (s Server) ask(ctx context.Context, addresses []string) (Kind, error) {
	own, err := s.certificate(ctx, s.Origin.HostPort)
	if err == nil {
		return s.compare(ctx, own, addresses), nil
	}
	// A server with a certificate that the config refuses is not down, and may have replaced the one that kubeadm knew.
	if !trust.BadCertificate(err) && s.isControlPlaneEndpoint(ctx, addresses) {
		return APIServer, nil
	}
	return Unknown, err
}

// anyOf runs the tests at once, and ends the others when one has passed.
func anyOf(ctx context.Context, tests ...func(context.Context) bool) bool {
	passed, _ := quickest.Answer(ctx, 2*timeout, tests, func(ctx context.Context, test func(context.Context) bool) (bool, error) {
		if !test(ctx) {
			return false, errors.New("it did not pass")
		}
		return true, nil
	})
	return passed
}

// ResemblesAPIServer reports whether the server's certificate has the name that every apiserver's has. That is no proof.
func (s Server) ResemblesAPIServer(ctx context.Context) bool {
	own, err := s.certificate(ctx, s.Origin.HostPort)
	return err == nil && s.Origin.Prefix == "" && hasSharedName(own)
}

// isKubernetesService reports whether this is a pod's in-cluster config.
func (s Server) isKubernetesService() bool {
	host := os.Getenv("KUBERNETES_SERVICE_HOST")
	// Some platforms put their gateway's name in the variable. The kubelet puts an address there.
	return address.IsIP(host) && s.Origin.HostPort == net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT"))
}

// compare looks for the member that has the server's own certificate, and so its key.
func (s Server) compare(ctx context.Context, own *x509.Certificate, addresses []string) Kind {
	name := cmp.Or(s.Config.ServerName, address.HostOf(s.Origin.HostPort))
	exact := address.IsIP(name) || slices.ContainsFunc(own.DNSNames, func(n string) bool { return strings.EqualFold(n, name) })
	if !exact && !hasSharedName(own) {
		// An organisation's wildcard certificate may be on its gateway and on its apiservers alike.
		return Gateway
	}
	var different atomic.Int32
	var tests []func(context.Context) bool
	for _, hostPort := range addresses {
		tests = append(tests, func(ctx context.Context) bool {
			theirs, err := s.certificate(ctx, hostPort)
			same := err == nil && theirs.Equal(own)
			if !same && (err == nil || trust.BadCertificate(err)) {
				different.Add(1)
			}
			return same
		})
	}
	switch {
	case anyOf(ctx, tests...):
		return APIServer
	case !hasSharedName(own), len(addresses) > 0 && int(different.Load()) == len(addresses):
		return Gateway
	default:
		// A load balancer may have chosen a member that cannot be reached from here.
		return Unknown
	}
}

func hasSharedName(c *x509.Certificate) bool { return c.VerifyHostname(trust.SharedName) == nil }
