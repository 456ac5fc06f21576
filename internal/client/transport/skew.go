package transport

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/util/version"
	apiversion "k8s.io/apimachinery/pkg/version"

	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// admit reports whether the attempt may use its connection, which is nil if the transport does not tell. If not, it cancels the attempt.
func (a *attempt) admit(conn *connection) bool {
	if a.call.balancer.options.MinVersion == nil {
		return true
	}
	err := a.checkVersion(conn)
	if err != nil {
		a.cancel(fmt.Errorf("%w to apiserver %s, %w", ErrTooOld, a.server.Target().HostPort, err))
	}
	return err == nil
}

// checkVersion asks once for each connection, and only after that is open: a server that restarts as another version has new ones.
func (a *attempt) checkVersion(conn *connection) (err error) {
	b := a.call.balancer
	var has *version.Version
	if conn != nil {
		has = conn.version.Load()
	}
	if has == nil && !a.call.upgrader {
		has, err = a.askVersion()
		switch {
		case errors.Is(err, errExpired):
			// The request will be denied in the same way, and the caller needs that answer to renew its credentials.
			return nil
		case err != nil:
			return fmt.Errorf("whose version is unknown: GET /version: %w", err)
		case conn != nil:
			conn.version.Store(has)
		}
	}
	if has != nil && has.AtLeast(b.options.MinVersion) {
		return nil
	}
	var known bool
	b.locked(func(now time.Time) {
		known = b.session.Rank(now, a.server) == session.TooOld
		if has != nil {
			b.session.LearnTooOld(now, a.server)
		}
	})
	switch {
	case has == nil && known:
		// An upgrader can send no other request, and so goes by what the caller's other clients have found.
		return fmt.Errorf("which is older than %s", b.options.MinVersion)
	case has == nil:
		return nil
	case !known:
		b.options.Log.V(1).Info("Passing over an older apiserver", "server", a.server.Target().HostPort, "version", has.String())
	}
	return fmt.Errorf("whose version %s is older than %s: upgrade the apiservers first", has, b.options.MinVersion)
}

// askVersion asks with the call's credentials. It returns errExpired if they are denied.
// It takes no turn on the path, since the attempt holds that.
func (a *attempt) askVersion() (*version.Version, error) {
	target := a.server.Target()
	resp, err := a.call.route.RoundTrip(target, func() (*http.Request, error) {
		req, err := http.NewRequestWithContext(a.ctx, http.MethodGet, target.String()+"/version", nil)
		if err == nil {
			req.Header = credentials(a.call.req.Header, "Impersonate-")
		}
		return req, err
	})
	if err != nil {
		if a.ctx.Err() == nil {
			a.server.Failed(trust.Fault(err, false), err.Error())
		}
		return nil, err
	}
	defer resp.Body.Close()
	a.server.Heard()
	switch resp.StatusCode {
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
