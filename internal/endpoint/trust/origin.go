package trust

import (
	"net/http"
	"net/url"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// Origin is the server that client-go believes it is talking to.
type Origin struct {
	address.Server
	// Host is the URL's host as client-go spells it.
	Host string
	// Credentials may be nil.
	Credentials *Credentials
	verified    bool
}

// OriginOf returns the config's own server. Its credentials follow the files that the config names.
func OriginOf(config *rest.Config) (Origin, error) {
	u, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return Origin{}, err
	}
	server, err := address.ParseServer((&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}).String())
	origin := Origin{Server: server, Host: u.Host, verified: server.Scheme == "https" && !config.Insecure}
	if files := config.TLSClientConfig; files.CAFile != "" || files.CertFile != "" {
		origin.Credentials = Follow(func() rest.TLSClientConfig { return files })
	}
	return origin, err
}

// Route is NewRoute, for a route that follows the origin's credentials.
func (o Origin) Route(next http.RoundTripper) *Route {
	r := NewRoute(next, o.Server)
	if o.Credentials == nil {
		return r
	}
	// client-go has just read the files, which may be newer than the last look.
	o.Credentials.look()
	if r.siblings != nil {
		r.siblings.credentials = o.Credentials
	} else if r.upgrader != nil {
		o.Credentials.renew(r.upgrader)
	}
	return r
}

// Verified reports whether a config with this origin checks who answers it, as advertised addresses need.
func (o Origin) Verified() bool { return o.verified }
