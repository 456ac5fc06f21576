package reach

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/pkg/snapshot"
)

// maxFinding is far more than a finding takes.
const maxFinding = 1 << 12

// finding is what this user's commands have found out about a kubeconfig's server.
type finding struct {
	Kind     front.Kind `json:"kind,omitempty"`
	Examined time.Time  `json:"examined,omitzero"`
	// Warned means that the user has been told that the members cannot be learned.
	Warned bool `json:"warned,omitempty"`
}

// evidence decides whether members that the user did not ask for may be used. It keeps its finding in the user's
// cache folder, for when the server is down. The remembered members are no evidence: earlier releases learned them through gateways too.
type evidence struct {
	server front.Server
	// path is empty if there is no cache folder.
	path string

	mu      sync.Mutex
	finding finding
}

func evidenceOf(cluster kubeconfig.Resolved, server front.Server) *evidence {
	// One URL may lead to different things by another TLS name or proxy, or after a tunnel's port is used again.
	tls := rest.Config{TLSClientConfig: rest.TLSClientConfig{CAFile: cluster.Config.CAFile, CAData: cluster.Config.CAData}}
	_ = rest.LoadTLSFiles(&tls) // The first request says what is wrong with the file.
	key := []string{server.Origin.String(), cluster.Config.ServerName, string(tls.CAData)}
	if cluster.Cluster != nil {
		key = append(key, cluster.Cluster.ProxyURL)
	}
	e := &evidence{server: server}
	e.path, _ = statefile.DefaultPath("server", fmt.Sprintf("%q", key))
	if text, err := textfile.Read(e.path, maxFinding); err != nil || json.Unmarshal(text, &e.finding) != nil {
		e.finding = finding{}
	}
	return e
}

// check returns why the members may not be used in place of the server, or nil if they may.
func (e *evidence) check(ctx context.Context, members []snapshot.Member) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(members) > 0 && time.Since(e.finding.Examined).Abs() >= relearnEvery {
		kind, err := e.server.Examine(ctx, members)
		// With nothing known of a server that is down, the next command tries again.
		if kind = cmp.Or(kind, e.finding.Kind); ctx.Err() == nil && (err == nil || kind != front.Unknown) {
			e.finding.Kind, e.finding.Examined = kind, time.Now()
			e.saveLocked()
		}
	}
	switch e.finding.Kind {
	case front.APIServer:
		return nil
	case front.Gateway:
		return fmt.Errorf("%s %w", e.server.Origin, errGateway)
	default:
		return fmt.Errorf("nothing shows that %s is an apiserver, or passes TLS through to one", e.server.Origin)
	}
}

var errGateway = errors.New("is a gateway, not an apiserver")

// firstWarning reports true once for a server, among all of the user's commands.
func (e *evidence) firstWarning(ctx context.Context) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	// Behind a gateway, the members would be of no use.
	if e.finding.Warned || !e.server.ResemblesAPIServer(ctx) {
		return false
	}
	e.finding.Warned = true
	e.saveLocked()
	return true
}

// saveLocked reports nothing: the file is a cache that the user never asked for.
func (e *evidence) saveLocked() {
	text, _ := json.Marshal(e.finding) // Plain fields cannot fail.
	if e.path != "" && os.MkdirAll(filepath.Dir(e.path), 0o700) == nil {
		_ = textfile.Replace(e.path, append(text, '\n'))
	}
}
