package cluster

import (
	"path/filepath"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

// Reading is an apilb proxy that reads requests.
type Reading struct {
	*Sidecar
	// CAFile is its own CA.
	CAFile string
	// ReadingAddress is where it reads a caller that sends no TLS name.
	ReadingAddress string
	tester         *rest.Config
}

// ReadingProxy starts "apilb-proxy --serving-dir".
func (c *Cluster) ReadingProxy(t T, flags ...string) *Reading {
	t.Helper()
	dir := Dir(t)
	r := &Reading{Sidecar: Proxy(t, append([]string{"--serving-dir", dir, "--certificate-authority", c.CAFile}, flags...)...), CAFile: filepath.Join(dir, "ca.crt")}
	written, err := clientcmd.BuildConfigFromFlags("", r.Kubeconfig(t, c.Kubeconfig(t)))
	Must(t, err)
	r.tester = c.Config(r.Address)
	r.ReadingAddress = strings.TrimPrefix(written.Host, "https://")
	r.tester.TLSClientConfig = written.TLSClientConfig
	r.tester.ServerName = servingca.Name
	return r
}

// Kubeconfig returns the path of what "apilb kubeconfig" makes of another.
func (r *Reading) Kubeconfig(t T, direct string) string {
	t.Helper()
	return File(t, "reading.conf", []byte(APILB(t, "kubeconfig", "--kubeconfig", direct, "--sidecar", r.Address, "--sidecar-ca", r.CAFile).OK(t)))
}

// Config returns the tester's plain config, which asks by the TLS name to be read.
func (r *Reading) Config() *rest.Config { return rest.CopyConfig(r.tester) }
