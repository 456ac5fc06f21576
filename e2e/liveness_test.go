package e2e

import (
	"io"
	"net"
	"regexp"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
)

func TestTheProxysLivenessProbeReachesNoAPIServer(t *testing.T) {
	c := shared(t)
	s := c.Servers[0]
	proxy := cluster.Proxy(t, "--xds-server", cluster.Address(cluster.IP(9)), "--apiserver-endpoints", s.Address, "--certificate-authority", c.CAFile)
	failedHandshakes := func() string {
		metrics := must(s.Admin.Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context()))(t)
		return string(regexp.MustCompile(`\napiserver_tls_handshake_errors_total (\S+)`).FindSubmatch(metrics)[1])
	}
	before := failedHandshakes()
	for range 20 {
		conn := must(net.Dial("tcp", proxy.Address))(t).(*net.TCPConn)
		cluster.Must(t, conn.CloseWrite())
		// The proxy closes its end once it has done all that it will.
		_, _ = io.Copy(io.Discard, conn)
		conn.Close()
	}
	awaitServedBy(t, c, proxy, s)
	if after := failedHandshakes(); after != before {
		t.Errorf("the apiserver's count of failed handshakes went from %s to %s", before, after)
	}
}
