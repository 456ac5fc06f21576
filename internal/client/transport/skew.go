package transport

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/util/version"
	apiversion "k8s.io/apimachinery/pkg/version"

	"github.com/apilb/apilb/internal/endpoint/trust"
)

const (
	// oldHold is how long a server that is too old is passed over. It may be upgraded at any time.
	oldHold = 10 * time.Second
	// maxVetted is how many connections' versions are remembered. Forgetting one costs a request.
	maxVetted = 64
)

// errSkew starts the error of an attempt that was not sent, because of Options.MinVersion.
var errSkew = errors.New("apilb: not sending")

// vettedRoundTrip sends the attempt's request, unless its server is older than Options.MinVersion.
func (a *attempt) vettedRoundTrip(build func(trust.Target) (*http.Request, error)) (*http.Response, error) {
	if !a.route.Traced() {
		if err := a.vet(nil); err != nil {
			a.cancel(err)
			return nil, err
		}
	}
	resp, err := a.via.roundTrip(a.ctx, build)
	if cause := context.Cause(a.ctx); err != nil && errors.Is(cause, errSkew) {
		err = cause
	}
	return resp, err
}

// vet returns an error unless the attempt may use its connection, which is nil if the transport does not tell.
// It asks once for each connection, and only after that is open: a server that restarts as another version has new ones.
func (a *attempt) vet(conn net.Conn) error {
	b, hostPort := a.balancer, a.server.Target().HostPort
	if b.options.MinVersion == nil {
		return nil
	}
	var has *version.Version
	if known, found := b.vetted.Get(conn); found {
		has = known.(*version.Version)
	} else if a.upgrader {
		// It can send no other request, and so goes by what other clients of the balancer have found.
		if b.aversions.rank(a.server) == ruledOut {
			return fmt.Errorf("%w to apiserver %s, which is older than %s", errSkew, hostPort, b.options.MinVersion)
		}
		return nil
	} else {
		var err error
		if has, err = a.askVersion(); errors.Is(err, errExpired) {
			// The request will be refused in the same way, and the caller needs that answer to renew its credentials.
			return nil
		} else if err != nil {
			return fmt.Errorf("%w to apiserver %s, whose version is unknown: GET /version: %w", errSkew, hostPort, err)
		}
		if conn != nil {
			b.vetted.Add(conn, has)
		}
	}
	if has.AtLeast(b.options.MinVersion) {
		return nil
	}
	if b.aversions.rank(a.server) != ruledOut {
		b.options.Log.V(1).Info("Passing over an older apiserver", "server", hostPort, "version", has.String())
	}
	b.aversions.hold(a.server, ruledOut, oldHold)
	return fmt.Errorf("%w to apiserver %s, whose version %s is older than %s: upgrade the apiservers first", errSkew, hostPort, has, b.options.MinVersion)
}

// admit is vet for net/http's hook, which cannot return an error. HTTP/2 sends
// nothing for a request that has ended. HTTP/1.1 might, so its connection is closed.
func (a *attempt) admit(conn net.Conn) bool {
	err := a.vet(conn)
	if err == nil {
		return true
	}
	a.cancel(err)
	if secure, is := conn.(*tls.Conn); !is || secure.ConnectionState().NegotiatedProtocol != "h2" {
		closeDead(conn)
	}
	return false
}

// askVersion asks with the call's credentials. It returns errExpired if they are refused.
func (a *attempt) askVersion() (*version.Version, error) {
	// Not the attempt's own context, whose hooks would vet this request too.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer context.AfterFunc(a.ctx, cancel)()
	target := a.server.Target()
	resp, err := a.route.RoundTrip(target, func() (*http.Request, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String()+"/version", nil)
		if err == nil {
			req.Header = credentials(a.req.Header, "Impersonate-")
		}
		return req, err
	})
	if err != nil {
		if ctx.Err() == nil {
			a.server.Failed(trust.Fault(err, false), err.Error())
		}
		return nil, err
	}
	defer resp.Body.Close()
	switch a.server.Heard(); resp.StatusCode {
	case http.StatusOK:
	case http.StatusUnauthorized:
		return nil, errExpired
	default:
		return nil, errors.New(resp.Status)
	}
	var info apiversion.Info
	if err := json.NewDecoder(io.LimitReader(resp.Body, maxHead)).Decode(&info); err != nil {
		return nil, err
	}
	return version.ParseGeneric(info.GitVersion)
}
