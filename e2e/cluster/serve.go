package cluster

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
)

// ServeTLS serves at an address until the test ends, with a certificate from the cluster's CA for a name or an IP address.
func (c *Cluster) ServeTLS(t T, address string, handler http.Handler, host string) {
	server := &httptest.Server{
		Listener: Value((&net.ListenConfig{}).Listen(t.Context(), "tcp", address))(t), TLS: c.CA.Config(c.CA.Issue(host, host)),
		Config: &http.Server{Handler: handler, ReadHeaderTimeout: Patience, ErrorLog: log.New(io.Discard, "", 0)},
	}
	server.StartTLS()
	t.Cleanup(server.Close)
}
