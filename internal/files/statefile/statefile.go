// Package statefile keeps the last good endpoints across a restart.
package statefile

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

const (
	formatVersion = 1
	maxFile       = 1 << 20
	// refreshEvery is how often an unchanged state is saved, to show that it still holds.
	refreshEvery = 24 * time.Hour
	// retryAfter is the wait after a save has failed.
	retryAfter = 5 * time.Second
	// staleAfter is the age from which a state is only a last resort.
	staleAfter = 30 * 24 * time.Hour
)

// State is what is saved. Health and weights are not, since they do not outlast a restart.
type State struct {
	Snapshot snapshot.Snapshot
	// Replicas are the addresses of xds-servers.
	Replicas []string
	// Policy is the text of xds-server's last good policy.
	Policy string
	// Roster is xds-server's list of expected apiservers, which has a version of its own.
	Roster json.RawMessage
}

type file struct {
	Version  int             `json:"version"`
	Saved    time.Time       `json:"saved"`
	Owner    string          `json:"owner"`
	Affinity string          `json:"affinity,omitempty"`
	Members  []fileMember    `json:"members"`
	Replicas []string        `json:"replicas,omitempty"`
	Policy   string          `json:"policy,omitempty"`
	Roster   json.RawMessage `json:"roster,omitempty"`
}

type fileMember struct {
	Name     string `json:"name"`
	Address  string `json:"address"`
	Node     string `json:"node,omitempty"`
	Zone     string `json:"zone,omitempty"`
	Draining bool   `json:"draining,omitempty"`
}

// Store is one state file. A nil *Store keeps nothing.
type Store struct {
	path, owner string
	log         logr.Logger
	latest      chan State
}

// New returns a store, or nil if the path is empty. The owner tells clusters
// apart, so that one's endpoints are never used for another.
func New(path, owner string, log logr.Logger) *Store {
	if path == "" {
		return nil
	}
	return &Store{path: path, owner: owner, log: log.WithValues("stateFile", path), latest: make(chan State, 1)}
}

// DefaultPath returns a file in the user's cache folder that depends on the key.
func DefaultPath(program, key string) (string, error) {
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256([]byte(key))
	return filepath.Join(dir, "apilb", fmt.Sprintf("%s-%x.json", program, sum[:6])), nil
}

// Load returns the saved state, or an empty one. It logs what is wrong with the
// file, which never stops a start.
func (s *Store) Load() State {
	if s == nil {
		return State{}
	}
	text, err := textfile.Read(s.path, maxFile)
	if errors.Is(err, fs.ErrNotExist) {
		return State{}
	}
	var state State
	var saved time.Time
	if err == nil {
		state, saved, err = Parse(text, s.owner)
	}
	if err != nil {
		s.log.Error(err, "Ignoring the saved state; it will be replaced at the next update")
		return State{}
	}
	if time.Since(saved) > staleAfter {
		s.log.Error(nil, "The saved state is stale; its endpoints rank no higher than the configured ones", "saved", saved)
		for i := range state.Snapshot.Members {
			state.Snapshot.Members[i].Health = balancer.Standby
		}
	}
	return state
}

// Parse reads a state file's text.
func Parse(text []byte, owner string) (State, time.Time, error) {
	var f file
	switch err := json.Unmarshal(text, &f); {
	case err != nil:
		return State{}, f.Saved, fmt.Errorf("the file is torn or is not a state file: %w", err)
	case f.Version != formatVersion:
		return State{}, f.Saved, fmt.Errorf("the file has version %d, and this release reads version %d", f.Version, formatVersion)
	case f.Owner != owner:
		return State{}, f.Saved, fmt.Errorf("the file was saved for %q, not for %q", f.Owner, owner)
	case len(f.Members) == 0 || len(f.Members) > snapshot.MaxMembers:
		return State{}, f.Saved, fmt.Errorf("the file lists %d members", len(f.Members))
	}
	state := State{Policy: f.Policy, Roster: f.Roster}
	var err error
	state.Snapshot.Affinity, _ = balancer.ParseAffinity(f.Affinity)
	for _, saved := range f.Members {
		m := snapshot.Member{Endpoint: balancer.Endpoint{Name: saved.Name, Node: saved.Node, Zone: saved.Zone}}
		if m.Address, err = address.HostPort(saved.Address); err != nil {
			return State{}, f.Saved, err
		}
		if saved.Draining {
			m.Health = balancer.Draining
		}
		state.Snapshot.Members = append(state.Snapshot.Members, m)
	}
	for _, replica := range f.Replicas {
		if replica, err = address.HostPort(replica); err != nil {
			return State{}, f.Saved, err
		}
		state.Replicas = append(state.Replicas, replica)
	}
	return state, f.Saved, nil
}

// Marshal returns a state file's text.
func Marshal(state State, owner string, saved time.Time) []byte {
	f := file{Version: formatVersion, Saved: saved.UTC(), Owner: owner, Affinity: string(state.Snapshot.Affinity), Replicas: state.Replicas}
	f.Policy, f.Roster = state.Policy, state.Roster
	for _, m := range state.Snapshot.Members {
		f.Members = append(f.Members, fileMember{m.Name, m.Address, m.Node, m.Zone, m.Health == balancer.Draining})
	}
	text, _ := json.MarshalIndent(f, "", "  ") // Plain fields cannot fail.
	return append(text, '\n')
}

// Save hands the state to Run, and never waits for the disk. Calls must not overlap.
func (s *Store) Save(state State) {
	if s == nil || len(state.Snapshot.Members) == 0 {
		return
	}
	select {
	case <-s.latest:
	default:
	}
	s.latest <- state
}

// Run writes each change, until ctx ends.
func (s *Store) Run(ctx context.Context) {
	if s == nil {
		return
	}
	refresh := time.NewTicker(refreshEvery)
	defer refresh.Stop()
	var state State
	var written []byte
	failing := false
	for done := false; !done; {
		select {
		case state = <-s.latest:
		case <-refresh.C:
			written = nil
		case <-ctx.Done():
			done = true
			if len(s.latest) > 0 {
				state = <-s.latest
			}
		}
		content := Marshal(state, s.owner, time.Time{})
		if len(state.Snapshot.Members) == 0 || bytes.Equal(content, written) {
			continue
		}
		err := os.MkdirAll(filepath.Dir(s.path), 0o700)
		if err == nil {
			err = textfile.Replace(s.path, Marshal(state, s.owner, time.Now().Truncate(time.Second)))
		}
		if err != nil && !failing {
			s.log.Error(err, "Cannot save the state, and will keep trying; check that the folder is writable")
		}
		failing = err != nil
		if failing {
			written = nil
			refresh.Reset(retryAfter)
		} else {
			written = content
			refresh.Reset(refreshEvery)
		}
	}
}
