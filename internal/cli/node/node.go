// Package node installs apilb on a kubeadm node, as systemd services.
//
// Only SetEndpoint changes files of kubeadm's. The rest derives its own from them, in passes
// that can be repeated or cut short at any point. So it does not matter whether
// kubeadm init, join, upgrade or reset comes before or after.
package node

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"time"

	"github.com/apilb/apilb/internal/cli/node/redirect"
)

// Endpoint is the proxy's address on every node, and so the cluster's controlPlaneEndpoint.
const Endpoint = "127.0.0.1:7445"

// DefaultPatience is how long a kubelet that was moved has to renew its lease. Its pods would be evicted after five minutes.
const DefaultPatience = 2 * time.Minute

const (
	proxyMetrics = "127.0.0.1:7446"
	xdsPort      = "18000"
	xdsHealth    = "127.0.0.1:18001"
	xdsMetrics   = "127.0.0.1:18002"
	// xdsName is in the certificate of every xds-server.
	xdsName = "xds-server.apilb-system.svc"
	// requestTimeout bounds each request to an apiserver.
	requestTimeout = 15 * time.Second
)

// kubeadm's files.
const (
	kubeletConf       = "/etc/kubernetes/kubelet.conf"
	adminConf         = "/etc/kubernetes/admin.conf"
	apiserverManifest = "/etc/kubernetes/manifests/kube-apiserver.yaml"
	apiserverCert     = "/etc/kubernetes/pki/apiserver.crt"
	clusterCA         = "/etc/kubernetes/pki/ca.crt"
	clusterCAKey      = "/etc/kubernetes/pki/ca.key"
	kubeletCert       = "/var/lib/kubelet/pki/kubelet-client-current.pem"
)

// Our own files. All that is in configDir and stateDir is ours.
const (
	configDir  = "/etc/apilb/node"
	recordFile = configDir + "/installation.json"
	// ownCA is a copy, since kubeadm join refuses a node that has clusterCA.
	ownCA          = configDir + "/ca.crt"
	xdsClientCert  = configDir + "/xds-server-client.pem"
	xdsServingCert = configDir + "/xds-server.pem"

	// The proxy can write in stateDir, so nothing that others trust may be there.
	stateDir   = "/var/lib/apilb/node"
	servingDir = stateDir + "/serving"
	proxyState = stateDir + "/proxy.json"
	// systemd moves xdsStateDir to xdsPrivateDir, and leaves a link.
	xdsStateDir, xdsPrivateDir = "/var/lib/apilb-xds-server", "/var/lib/private/apilb-xds-server"
	earlierXDSStateDir         = stateDir + "/xds-server"

	// These two are in the kubelet's folder, so that kubeadm reset undoes the move.
	movedConf = "/var/lib/kubelet/apilb.conf"
	movedEnv  = "/var/lib/kubelet/apilb.env"

	programDir = "/usr/local/libexec/apilb"
	localBin   = "/usr/local/bin"
	unitDir    = "/etc/systemd/system"
	lockFile   = "/run/apilb-node.lock"
)

const (
	proxySocket  = "apilb-proxy.socket"
	proxyUnit    = "apilb-proxy.service"
	podsUnit     = "apilb-pods.service"
	xdsUnit      = "apilb-xds-server.service"
	maintainUnit = "apilb-node.service"
	kubeletUnit  = "kubelet.service"
)

// Node is a machine. Every field but DryRun and ProgramFolder must be set.
type Node struct {
	// Root is put before every path.
	Root string
	// ProgramFolder is the one that this program runs from.
	ProgramFolder string
	// Systemctl runs that program, and returns what it printed.
	Systemctl func(ctx context.Context, args ...string) (string, error)
	// Run runs nft and ip, and only on a node that has, or is to have, the rule for pods.
	Run  redirect.Runner
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Say is told of each change before it is made.
	Say    func(string)
	DryRun bool
	// Patience is as in DefaultPatience.
	Patience time.Duration
}

var errNotInstalled = errors.New("apilb is not installed on this node: run apilb node install")

// pass is one look at the node, and the changes that follow from it.
type pass struct {
	Node
	record record
	// installed says that there was a record, and saved is its text.
	installed bool
	saved     string
	// installing also starts what has been stopped, and tries again what has failed.
	installing bool
	// rechecking also asks the cluster again for what seldom changes.
	rechecking bool
	// pretended holds what a dry run would have written.
	pretended map[string][]byte
}

// look starts a pass that changes nothing.
func (n Node) look() (*pass, error) {
	p := &pass{Node: n, pretended: map[string][]byte{}}
	return p, p.load()
}

// change runs a pass while no other does.
func (n Node) change(ctx context.Context, body func(*pass) error) error {
	if !n.DryRun {
		unlock, err := lock(ctx, n.path(lockFile))
		if err != nil {
			return err
		}
		defer unlock()
	}
	p, err := n.look()
	if err != nil {
		return err
	}
	return body(p)
}

func (n Node) path(name string) string { return filepath.Join(n.Root, name) }

// announce says what is about to be done, and reports whether to do it.
func (p *pass) announce(format string, args ...any) bool {
	p.Say(fmt.Sprintf(format, args...))
	return !p.DryRun
}

func digest(parts ...string) string {
	return fmt.Sprintf("%.12x", sha256.Sum256(fmt.Appendf(nil, "%q", parts)))
}
