package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"path/filepath"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

// namelessClients ignore a kubeconfig's tls-server-name.
const namelessClients = "fabric8, the official Java client, kopf and a Go program given --server"

func (o *kubeconfigOptions) printForSidecar(cmd *cobra.Command) error {
	choose := o.passedThrough
	if o.sidecarCA != "" {
		choose = o.read
	}
	sidecar, note, err := choose()
	if err != nil {
		return err
	}
	text, err := kubeconfig.ForSidecar(o.cluster.clientConfig(), sidecar)
	if err != nil {
		return err
	}
	if note != "" {
		cmd.PrintErrln(note)
	}
	_, err = cmd.OutOrStdout().Write(text)
	return err
}

func (o *kubeconfigOptions) passedThrough() (sidecar kubeconfig.Sidecar, note string, err error) {
	host, _, err := net.SplitHostPort(o.sidecar)
	return kubeconfig.Sidecar{HostPort: o.sidecar}, fmt.Sprintf(
		"This kubeconfig sets tls-server-name, which %s ignore. They work with it only if every apiserver's certificate has %s (in kubeadm, apiServer.certSANs). "+
			"Otherwise start apilb proxy with --serving-dir, and add --sidecar-ca here.", namelessClients, host), err
}

// read leads to the proxy's reading address, which needs no TLS name, if its folder says where that is.
func (o *kubeconfigOptions) read() (sidecar kubeconfig.Sidecar, note string, err error) {
	ca, err := servingca.ReadCA(o.sidecarCA)
	if errors.Is(err, fs.ErrNotExist) {
		return sidecar, "", fmt.Errorf("--sidecar-ca: %w; apilb proxy makes it as it first starts with --serving-dir", err)
	} else if err != nil {
		return sidecar, "", fmt.Errorf("--sidecar-ca: %w", err)
	}
	byName := kubeconfig.Sidecar{HostPort: o.sidecar, Name: servingca.Name, CA: ca}
	if o.byName {
		return byName, "", nil
	}
	dir := filepath.Dir(o.sidecarCA)
	proxies, err := servingca.ReadAddresses(dir)
	if err != nil {
		return sidecar, "", fmt.Errorf("--sidecar-ca: %w, or add --sidecar-by-name", err)
	}
	for _, p := range proxies {
		switch {
		case reaches(o.sidecar, p.Reading):
		case reaches(o.sidecar, p.Listen):
			note = fmt.Sprintf("The kubeconfig's server is %s, where the proxy at %s reads every caller.", p.Reading, o.sidecar)
			if p.OnlyListenIsHeld {
				note += " systemd does not hold that port while the proxy restarts, so for a kubelet add --sidecar-by-name."
			}
		default:
			continue
		}
		return kubeconfig.Sidecar{HostPort: p.Reading, CA: ca}, note, nil
	}
	remedy := "Restart the proxy with this release and see its log, and name the ca.crt in its --serving-dir itself, not a copy."
	if len(proxies) > 0 {
		remedy = fmt.Sprintf("On the proxy's own machine, give them one from --sidecar %s.", proxies[0].Reading)
	}
	return byName, fmt.Sprintf("%s records no reading address for %s, so this kubeconfig sets tls-server-name, which %s ignore. %s", dir, o.sidecar, namelessClients, remedy), nil
}

// reaches reports whether an address that a user gave leads over loopback to one that is bound.
func reaches(given, bound string) bool {
	host, port, _ := net.SplitHostPort(given)
	listener, err := netip.ParseAddrPort(bound)
	if err != nil || port != strconv.Itoa(int(listener.Port())) {
		return false
	}
	if host == "localhost" || host == servingca.Name {
		return listener.Addr().IsLoopback() || listener.Addr().IsUnspecified()
	}
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() && (ip == listener.Addr() || listener.Addr().IsUnspecified())
}
