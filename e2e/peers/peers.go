// Package peers runs the load balancers that apilb is compared with, set up as their usual guides say.
package peers

import (
	"fmt"
	"os"
	"strings"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

func each(c *cluster.Cluster, line func(s *cluster.APIServer) string) string {
	var text strings.Builder
	for _, s := range c.Servers {
		text.WriteString(line(s) + "\n")
	}
	return text.String()
}

func haproxy(t cluster.T, c *cluster.Cluster, settings, serverOptions string) *cluster.Sidecar {
	listen := cluster.Address(cluster.IP(4))
	config := fmt.Sprintf("global\n nbthread 1\n maxconn 4000\nlisten apiservers\n mode tcp\n bind %s\n%s\n", listen, settings) +
		each(c, func(s *cluster.APIServer) string {
			return fmt.Sprintf(" server %s %s check check-ssl verify required ca-file %s %s", s.Name, s.Address, c.CAFile, serverOptions)
		})
	p := cluster.Spawn(t, "haproxy", cluster.Program(t, programs.HAProxy), "-db", "-f", cluster.File(t, "haproxy.cfg", []byte(config)))
	p.AwaitPort(t, listen)
	return &cluster.Sidecar{Process: p, Address: listen}
}

// HAProxyGuide follows kubeadm's guide to high availability, and returns its address.
func HAProxyGuide(t cluster.T, c *cluster.Cluster) string {
	return haproxy(t, c, ` balance roundrobin
 retries 1
 option redispatch
 option httpchk GET /healthz
 timeout connect 5s
 timeout client 20s
 timeout server 20s
 timeout check 10s`, "").Address
}

// HAProxyTuned is set for the fastest failover, and returns its address.
func HAProxyTuned(t cluster.T, c *cluster.Cluster) string { return StartHAProxyTuned(t, c).Address }

// StartHAProxyTuned is HAProxyTuned for a caller that needs the process too.
func StartHAProxyTuned(t cluster.T, c *cluster.Cluster) *cluster.Sidecar {
	return haproxy(t, c, ` balance leastconn
 retries 3
 option redispatch 1
 option httpchk GET /readyz
 timeout connect 250ms
 timeout client 1h
 timeout server 1h
 timeout check 1s`, "inter 250ms fastinter 100ms fall 2 rise 2 on-marked-down shutdown-sessions")
}

// Nginx is set as Kubespray sets it, and returns its address.
func Nginx(t cluster.T, c *cluster.Cluster) string { return StartNginx(t, c).Address }

// StartNginx is Nginx for a caller that needs the process too.
func StartNginx(t cluster.T, c *cluster.Cluster) *cluster.Sidecar {
	listen, dir := cluster.Address(cluster.IP(4)), cluster.Dir(t)
	var config string
	if module := "/usr/lib/nginx/modules/ngx_stream_module.so"; exists(module) {
		config = "load_module " + module + ";\n"
	}
	config += fmt.Sprintf(`daemon off; master_process off; pid %s/pid; error_log stderr;
events { worker_connections 4000; }
stream {
  upstream apiservers { least_conn; %s }
  server { listen %s; proxy_pass apiservers; proxy_timeout 10m; proxy_connect_timeout 1s; }
}`, dir, each(c, func(s *cluster.APIServer) string { return "server " + s.Address + ";" }), listen)
	p := cluster.Spawn(t, "nginx", cluster.Program(t, programs.Nginx), "-e", "stderr", "-c", cluster.File(t, "nginx.conf", []byte(config)))
	p.AwaitPort(t, listen)
	return &cluster.Sidecar{Process: p, Address: listen}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// EnvoyStatic is set as k0s sets it, and returns its address.
func EnvoyStatic(t cluster.T, c *cluster.Cluster) string {
	listen := cluster.Address(cluster.IP(4))
	socket := func(hostPort string) string {
		host, port, _ := strings.Cut(hostPort, ":")
		return fmt.Sprintf("{socket_address: {address: %s, port_value: %s}}", host, port)
	}
	return cluster.RunEnvoy(t, listen, fmt.Sprintf(`static_resources:
  listeners:
  - address: %s
    filter_chains:
    - filters:
      - name: proxy
        typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy, stat_prefix: api, cluster: api}
  clusters:
  - name: api
    connect_timeout: 0.25s
    lb_policy: RANDOM
    health_checks: [{tcp_health_check: {}, timeout: 1s, interval: 5s, healthy_threshold: 3, unhealthy_threshold: 5}]
    load_assignment:
      cluster_name: api
      endpoints:
      - lb_endpoints:
%s`, socket(listen), each(c, func(s *cluster.APIServer) string { return "        - endpoint: {address: " + socket(s.Address) + "}" }))).Address
}
