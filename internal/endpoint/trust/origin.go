package trust

import (
	"net/url"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// Origin is the server that client-go believes it is talking to.
type Origin struct {
	address.Server
	// Host is the URL's host as client-go spells it.
	Host     string
	verified bool
}

// OriginOf returns the config's own server.
func OriginOf(config *rest.Config) (Origin, error) {
	u, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return Origin{}, err
	}
	server, err := address.ParseServer((&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}).String())
	return Origin{Server: server, Host: u.Host, verified: server.Scheme == "https" && !config.Insecure}, err
}

// Verified reports whether a config with this origin checks who answers it, as advertised addresses need.
func (o Origin) Verified() bool { return o.verified }
