package cluster

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// GoAway is the flag with which an apiserver ends HTTP/2 connections at random, as often as it allows.
const GoAway = "--goaway-chance=0.02"

// RestartWith restarts the server with other flags, until the test ends. Each replaces any of the same name.
func (s *APIServer) RestartWith(t T, flags ...string) {
	t.Helper()
	args := slices.DeleteFunc(slices.Clone(s.Args), func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, name+"=") })
	})
	s.restart(t, append(args, flags...))
}

// RestartAs restarts the server as another program, such as another version's, until the test ends.
func (s *APIServer) RestartAs(t T, program string, flags ...string) {
	t.Helper()
	s.restart(t, slices.Concat([]string{program}, s.Args[1:], flags))
}

// restart leaves the server dead after the test, for Heal to start as it was.
func (s *APIServer) restart(t T, args []string) {
	t.Helper()
	before := s.Args
	t.Cleanup(func() {
		s.Kill()
		s.Args = before
	})
	s.Kill()
	s.Args = args
	s.Start(t)
	s.AwaitReady(t)
}

// Backup copies etcd's data. The returned function restores it as etcd's manual says, with all the
// apiservers stopped, but does not bump the revision. That spoils the cluster for other tests.
func (c *Cluster) Backup(t T) (restore func()) {
	t.Helper()
	m, saved := c.Etcd.Members[0], filepath.Join(Dir(t), "data")
	data := strings.TrimPrefix(m.Args[slices.IndexFunc(m.Args, func(arg string) bool { return strings.HasPrefix(arg, "--data-dir=") })], "--data-dir=")
	resume := m.Hang()
	Must(t, os.CopyFS(saved, os.DirFS(data)))
	resume()
	return func() {
		t.Helper()
		for _, s := range c.Servers {
			s.Kill()
		}
		m.Kill()
		Must(t, os.RemoveAll(data))
		Must(t, os.Rename(saved, data))
		m.Start(t)
		m.AwaitReady(t)
		c.Heal(t)
	}
}
