package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/apilb/apilb/internal/endpoint/trust"
)

// Finding is the state of one part of an installation.
type Finding struct {
	Part string `json:"part"`
	OK   bool   `json:"ok"`
	// Warning marks a part that is OK, and yet may need something.
	Warning bool `json:"warning,omitempty"`
	// Detail says, for a part that is not OK, what it needs.
	Detail string `json:"detail"`
}

// finding has the detail, or else the error.
func finding(part, detail string, err error) Finding {
	if err != nil {
		detail = err.Error()
	}
	return Finding{Part: part, OK: err == nil, Detail: detail}
}

func warning(part, format string, args ...any) Finding {
	return Finding{Part: part, OK: true, Warning: true, Detail: fmt.Sprintf(format, args...)}
}

// Status looks at the installation, and changes nothing.
func (n Node) Status(ctx context.Context) ([]Finding, error) {
	p, err := n.look()
	if err != nil {
		return nil, err
	} else if !p.installed {
		return nil, errNotInstalled
	}
	var findings []Finding
	add := func(part string, check func(context.Context) (string, error)) {
		detail, err := check(ctx)
		findings = append(findings, finding(part, detail, err))
	}
	add("services", p.checkServices)
	findings = append(findings, p.programsFinding())
	if len(p.seeds()) == 0 && p.exists(kubeletConf) {
		return append(findings, finding("apiservers", "", errors.New("the node has joined, and has found none: run apilb node install with the address of one"))), nil
	} else if len(p.seeds()) == 0 {
		return append(findings, finding("apiservers", p.next(), nil)), nil
	}
	add("apiservers", p.checkAPIServers)
	add("kubelet", p.checkKubelet)
	findings = append(findings, p.versionFindings(ctx)...)
	// Until it has joined, the node has no certificate for xds-server.
	if p.exists(kubeletConf) {
		add("updates", p.checkUpdates)
	}
	if p.record.Local != "" {
		add("xds-server", p.checkXDSServer)
	}
	return append(findings, p.podFindings(ctx)...), nil
}

func (p *pass) checkServices(ctx context.Context) (string, error) {
	units := slices.Sorted(maps.Keys(p.record.Started))
	if !slices.Contains(units, maintainUnit) {
		return "", errors.New("an install or uninstall was interrupted: run it again")
	}
	for _, unit := range units {
		if !p.isActive(ctx, unit) {
			return "", fmt.Errorf("%s is not running: see journalctl -u %[1]s, and run apilb node install to start it", unit)
		}
	}
	return strings.Join(units, ", ") + " are running", nil
}

// checkAPIServers tries those that the proxy was given and those that it has saved.
func (p *pass) checkAPIServers(ctx context.Context) (string, error) {
	servers := p.knownServers()
	if len(servers) == 0 {
		return "", nil
	}
	cas, err := p.readCerts(ownCA)
	if err != nil {
		return "", fmt.Errorf("%w; run apilb node install", err)
	}
	list := strings.Join(servers, ", ")
	switch err := p.greet(ctx, servers, cas); {
	case err == nil:
		return "the node knows " + list + ", and at least one answers", nil
	case trust.BadCertificate(err):
		return "", fmt.Errorf("none of %s has a certificate that this node accepts: check the clock, and the apiservers' expiry. "+
			"If the cluster has a new CA, %s", list, p.remedy("run kubeadm reset, apilb node install with the new hash, and kubeadm join"))
	default:
		return "", fmt.Errorf("none of %s answers: if they have been replaced, run apilb node install with the address of a new one", list)
	}
}

func (p *pass) checkKubelet(ctx context.Context) (string, error) {
	own, err := p.kubeletCredentials()
	switch uses := p.kubeletKubeconfig(ctx); {
	case errors.Is(err, fs.ErrNotExist):
		return "it has not joined yet: run kubeadm join " + Endpoint, nil
	case err != nil:
		return "", err
	case p.record.Kubelet.Failed != "":
		return "", p.record.Kubelet.failure()
	case uses == "":
		return "", errors.New("it is not running: see journalctl -u kubelet")
	case uses != movedConf && !p.unitTakesVariable(ctx):
		return "", errOtherUnit
	case uses != movedConf || p.record.Kubelet.Worked == "":
		return "", errors.New("it has not been moved to the proxy yet: see journalctl -u apilb-node")
	}
	moved, err := p.throughProxy(own)
	if err != nil {
		return "", err
	}
	renewed, err := p.leaseRenewed(ctx, moved)
	if err != nil {
		return "", fmt.Errorf("its lease cannot be read through the proxy: %w", err)
	}
	// A kubelet renews every 10 s, and its lease lasts 40.
	age := time.Since(renewed).Round(time.Second)
	if age > 40*time.Second {
		return "", fmt.Errorf("it has not renewed its lease for %s: see journalctl -u kubelet", age)
	}
	return fmt.Sprintf("it uses the proxy, and renewed its lease %s ago", age), nil
}

func (p *pass) checkUpdates(ctx context.Context) (string, error) {
	metrics, err := p.askProxy(ctx, "/metrics")
	if err != nil {
		return "", fmt.Errorf("the proxy does not answer: %w", err)
	}
	if !strings.Contains(metrics, "\napilb_client_xds_connected 1\n") {
		return "", errors.New("the proxy reaches no xds-server, and so would not learn of a new apiserver: " +
			"run apilb node install on the control-plane nodes, open their port " + xdsPort + ", and see journalctl -u apilb-proxy")
	}
	return "the proxy follows an xds-server", nil
}

func (p *pass) checkXDSServer(ctx context.Context) (string, error) {
	const see = "see journalctl -u apilb-node"
	cas, err := p.readCerts(clusterCA)
	if err != nil {
		return "", err
	}
	var expiries []time.Time
	for _, c := range ownCertificates {
		leaf, err := p.verifyOwn(c, cas)
		if err != nil {
			return "", fmt.Errorf("%s: %w; %s", c.file, err, see)
		}
		expiries = append(expiries, leaf.NotAfter)
	}
	if p.record.Started[xdsUnit] == "" {
		return "", errors.New("it has not been started: " + see)
	}
	if err := p.checkRights(ctx); err != nil {
		return "", err
	}
	return "it has its rights, and its certificates last until " + slices.MinFunc(expiries, time.Time.Compare).Format(time.DateOnly), nil
}

// askProxy gets a page from the proxy's metrics port.
func (n Node) askProxy(ctx context.Context, page string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+proxyMetrics+page, nil)
	if err != nil {
		return "", err
	}
	resp, err := (&http.Client{Timeout: requestTimeout, Transport: &http.Transport{DialContext: n.Dial, DisableKeepAlives: true}}).Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return "", errors.New(resp.Status)
	}
	text, err := io.ReadAll(io.LimitReader(resp.Body, maxFile))
	return string(text), err
}
