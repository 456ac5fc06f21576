package guest

import (
	"strings"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
)

// wantConfined checks that, of the files that readable_by tries, each service reaches only those that it needs.
func (m *machine) wantConfined(t *testing.T, services ...string) {
	t.Helper()
	for _, service := range services {
		want, port := "/etc/apilb/node/given/xds-server/xds-server.pem", "18002"
		if service == "proxy" {
			want, port = "/etc/apilb/node/given/proxy/client.pem /var/lib/apilb/node/serving/apilb-ca.key /var/lib/kubelet/pki/kubelet-client-current.pem", "7446"
		}
		if got := strings.Join(strings.Fields(m.run(t, "readable_by "+service)), " "); got != want {
			t.Errorf("%s reaches %s, want %s", service, got, want)
		}
		// An alert needs this metric, which comes from /proc.
		cluster.Contains(t, m.run(t, "curl -sS 127.0.0.1:"+port+"/metrics | grep ^process_"), "process_start_time_seconds")
	}
}
