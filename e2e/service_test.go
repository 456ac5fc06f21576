package e2e

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
)

// As on a node whose kubelet has yet to get the certificate that the proxy shows to xds-server.
func TestTheProxyAsAServiceRestartsWithoutLoss(t *testing.T) {
	c, dir := shared(t), cluster.Dir(t)
	listen, metrics, missing := cluster.Address(cluster.IP(3)), cluster.Address(cluster.IP(3)), filepath.Join(dir, "missing.pem")
	flags := []string{
		"proxy", "--serving-dir", dir, "--certificate-authority", c.CAFile, "--metrics-bind-address", metrics,
		"--xds-server", cluster.Address(cluster.IP(9)), "--xds-ca-file", c.CAFile, "--xds-cert-file", missing, "--xds-key-file", missing,
	}
	if alone := cluster.APILB(t, append(flags, "--listen", listen, "--state-file", filepath.Join(dir, "state.json"))...); alone.Code == 0 {
		t.Error("it started with no way to find an apiserver")
	} else {
		contains(t, alone.Stderr, missing, "--apiserver-endpoints")
	}

	// The test holds the socket, as systemd would. A duplicate stays open in a child.
	listener := must(net.Listen("tcp", listen))(t)
	defer listener.Close()
	var socket int
	var err error
	cluster.Must(t, must(listener.(*net.TCPListener).SyscallConn())(t).Control(func(fd uintptr) { socket, err = syscall.Dup(int(fd)) }))
	cluster.Must(t, err)
	defer syscall.Close(socket)
	process := cluster.Spawn(t, "proxy", append([]string{
		"bash", "-c", fmt.Sprintf(`LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&%d`, socket), "bash", cluster.Program(t, programs.APILB),
	}, append(flags, "--apiserver-endpoints", strings.Join(c.URLs(), ","))...)...)
	process.AwaitLog(t, "Serving")
	process.AwaitLog(t, missing)

	config := c.Config(listen)
	config.CAFile, config.CAData, config.ServerName = filepath.Join(dir, "ca.crt"), nil, "apilb.localhost"
	run := traffic.Start(t, c)
	run.Add("read", config, traffic.Mix{ReadEvery: 50 * time.Millisecond, WriteEvery: 100 * time.Millisecond})
	run.Add("passed", c.Config(listen), traffic.WatchOnly)
	for range 3 {
		run.Await()
		cluster.Sleep(t, 1500*time.Millisecond)
		if code := process.Stop(t); code != 0 {
			t.Errorf("it exited with %d", code)
		}
		process.Start(t)
	}
	run.Await()
	h := run.Finish()
	// While the proxy restarts, its callers can only wait.
	h.Allowing(cluster.Patience).Keeps(t, "read", "passed")
	if h.Judge("read").FailedWrites > 0 {
		t.Errorf("%+v", h.Judge("read"))
	}
	contains(t, must(fetch(http.DefaultClient, "http://"+metrics+"/readyz?verbose"))(t), "[+]apiservers ok")
	contains(t, must(fetch(http.DefaultClient, "http://"+metrics+"/metrics"))(t),
		"\napilb_client_xds_connected 0\n", fmt.Sprintf("\napilb_client_server_healthy{server=%q} ", c.Servers[0].Address))
}
