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
	var err error
	switch options := &a.call.balancer.options; {
	case options.MinVersion == nil:
	case options.TolerateOlder:
		err = a.preferVersion(conn)
	default:
		err = a.requireVersion(conn)
	}
	if err != nil {
		a.cancel(fmt.Errorf("%w to apiserver %s, %w", ErrTooOld, a.server.Target().HostPort, err))
	}
	return err == nil
}

func (a *attempt) requireVersion(conn *connection) error {
	b := a.call.balancer
	has, err := a.versionOf(conn)
	switch {
	case errors.Is(err, errExpired):
		// The request will be denied in the same way, and the caller needs that answer to renew its credentials.
		return nil
	case err != nil:
		return fmt.Errorf("whose version is unknown: GET /version: %w", err)
	case has != nil && has.AtLeast(b.options.MinVersion):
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

// preferVersion holds nothing against a server whose version is unknown.
func (a *attempt) preferVersion(conn *connection) error {
	b := a.call.balancer
	has, _ := a.versionOf(conn)
	if has == nil || has.AtLeast(b.options.MinVersion) {
		return nil
	}
	var passOver bool
	b.locked(func(now time.Time) {
		b.session.LearnTooOld(now, a.server, a.call.All()...)
		if x := a.exchange.Load(); x != nil {
			passOver = x.machine.PassOver(now, a.Attempt)
		} else {
			passOver = b.session.HasNewer(now, a.server, nil)
		}
	})
	if passOver {
		return fmt.Errorf("whose version %s is older than %s, while a newer one may answer", has, b.options.MinVersion)
	}
	return nil
}

// versionOf asks once for each connection, and only after that is open: a server that restarts as another version has new ones.
// It returns nil for an upgrader, which cannot ask.
func (a *attempt) versionOf(conn *connection) (has *version.Version, err error) {
	if conn != nil {
		has = conn.version.Load()
	}
	if has != nil || a.call.upgrader {
		return has, nil
	}
	if has, err = a.askVersion(); err != nil {
		return nil, err
	}
	if conn != nil {
		conn.version.Store(has)
	}
	if b := a.call.balancer; has.AtLeast(b.options.MinVersion) {
		b.locked(func(time.Time) { b.session.LearnNewEnough(a.server) })
	}
	return has, nil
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
