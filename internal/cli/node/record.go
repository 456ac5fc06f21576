package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/cli/node/redirect"
)

// Version 2 added Pods. A record without that is saved as version 1, so that the node can go back to a release that knows no other.
const recordVersion = 2

// record is what a pass cannot see from the node itself. What must be undone is saved before it is done, and what has been achieved, after.
type record struct {
	Version int `json:"version"`
	// APIServers are where the proxy starts from.
	APIServers []string `json:"apiservers,omitempty"`
	// Local is this node's own apiserver. It is remembered because its manifest is away while it restarts.
	Local string `json:"local,omitempty"`

	// Files has those written outside our own folders, and whether each replaced another.
	Files map[string]bool `json:"files"`
	// Folders were made for those.
	Folders []string `json:"folders,omitempty"`
	// HadProxy says that a proxy's unit was running before.
	HadProxy bool `json:"hadProxy,omitempty"`

	// Release is a checksum of the programs.
	Release string `json:"release,omitempty"`
	// Started has, for each unit that may be enabled, a digest of what it was last started with.
	Started map[string]string `json:"started"`
	// Roles is a digest of what was last applied to the cluster.
	Roles   string `json:"roles,omitempty"`
	Kubelet move   `json:"kubelet,omitzero"`
	// Patience is that of the last install, for a move that comes later.
	Patience metav1.Duration `json:"patience,omitzero"`
	Pods     pods            `json:"pods,omitzero"`
}

// pods is how far the node's pods are led to the proxy.
type pods struct {
	// Wanted is the user's choice.
	Wanted bool `json:"wanted,omitempty"`
	// Service is the kubernetes Service's address, while that is wanted and the node has joined.
	Service netip.AddrPort `json:"service,omitzero"`
	// Begun says that the node may have the nftables table, and the proxy's address for pods.
	Begun bool `json:"begun,omitempty"`
}

// move is how far the kubelet has been moved to the proxy.
type move struct {
	// Begun says that the kubelet may be running with movedConf.
	Begun bool `json:"begun,omitempty"`
	// Worked and Failed are digests of the kubeconfig with which it did.
	Worked string `json:"worked,omitempty"`
	Failed string `json:"failed,omitempty"`
	Cause  string `json:"cause,omitempty"`
	// Marked says that the Node has been annotated since it worked.
	Marked bool `json:"marked,omitempty"`
}

func (p *pass) load() error {
	p.record = record{Version: recordVersion, Files: map[string]bool{}, Started: map[string]string{}}
	text, err := p.read(recordFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%w; run this as root", err)
	}
	err = json.Unmarshal(text, &p.record)
	service := p.record.Pods.Service
	if err != nil || p.record.Files == nil || p.record.Started == nil || service.IsValid() && !redirect.ValidService(service) {
		return fmt.Errorf("%s is damaged: restore it, or remove it and run apilb node install, after which uninstall cannot restore what was replaced", recordFile)
	}
	if p.record.Version > recordVersion {
		return fmt.Errorf("%s has version %d, from a later apilb: use that one", recordFile, p.record.Version)
	}
	p.installed, p.saved = true, string(text)
	return nil
}

// save writes the record, if it has changed.
func (p *pass) save() error {
	p.record.Version = recordVersion
	if p.record.Pods == (pods{}) {
		p.record.Version = 1
	}
	text, _ := json.MarshalIndent(p.record, "", "  ") // Plain fields cannot fail.
	if p.DryRun || string(text) == p.saved {
		return nil
	}
	if err := replace(p.path(recordFile), text, 0o600); err != nil {
		return err
	}
	p.saved = string(text)
	return nil
}
