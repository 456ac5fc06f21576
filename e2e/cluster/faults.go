package cluster

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/apilb/apilb/e2e/sandbox"
)

// Fault is something that can go wrong with one apiserver.
type Fault struct {
	Name string
	// Inject starts the fault. What it returns ends it, and waits until the server is ready.
	Inject func(t T, s *APIServer) (heal func())
}

func fault(name string, inject func(t T, s *APIServer) func()) Fault {
	return Fault{name, func(t T, s *APIServer) func() {
		undo := inject(t, s)
		return func() {
			undo()
			s.AwaitReady(t)
		}
	}}
}

// InjectAll starts the fault on each of the servers. What it returns ends it on all.
func (f Fault) InjectAll(t T, servers ...*APIServer) (heal func()) {
	var heals []func()
	for _, s := range servers {
		heals = append(heals, f.Inject(t, s))
	}
	return func() {
		for _, heal := range heals {
			heal()
		}
	}
}

// The faults. Only BlackHole and Pause need a network namespace and nftables.
var (
	Kill = fault("kill", func(t T, s *APIServer) func() {
		s.Kill()
		return func() { s.Start(t) }
	})
	Stop = fault("stop", func(t T, s *APIServer) func() {
		s.Shutdown(t)
		return func() { s.Start(t) }
	})
	Hang      = fault("hang", func(_ T, s *APIServer) func() { return s.Hang() })
	BlackHole = fault("black-hole", func(t T, s *APIServer) func() { return Isolate(t, s.IP) })
	LoseEtcd  = fault("lose-etcd", func(_ T, s *APIServer) func() { return s.EtcdLink.Cut() })
	SlowEtcd  = fault("slow-etcd", func(_ T, s *APIServer) func() { return s.EtcdLink.Delay(300 * time.Millisecond) })
	// Pause stops the whole machine, as a hypervisor does. Unlike in a hang, its kernel acknowledges nothing.
	Pause = fault("pause", func(t T, s *APIServer) func() {
		resume := s.Hang()
		reconnect := Isolate(t, s.IP)
		return func() {
			reconnect()
			resume()
		}
	})
)

// grace is how long a server has to stop. One with open watches would take a minute.
const grace = 3 * time.Second

// Shutdown sends SIGTERM, and SIGKILL after a grace period, as a kubelet does.
func (s *APIServer) Shutdown(T) {
	s.Signal(syscall.SIGTERM)
	select {
	case <-s.exited:
	case <-time.After(grace):
		s.Kill()
	}
}

// Isolate drops all packets to and from an address, until the returned function is called or the test ends.
func Isolate(t T, ip string) (heal func()) { return drop(t, "ip daddr "+ip, "ip saddr "+ip) }

// Partition drops the packets between two addresses.
func Partition(t T, a, b string) (heal func()) {
	return drop(t, "ip saddr "+a+" ip daddr "+b, "ip saddr "+b+" ip daddr "+a)
}

// LosePackets drops a share of the packets to and from an address, at random.
func LosePackets(t T, ip string, perThousand int) (heal func()) {
	chance := fmt.Sprint(" numgen random mod 1000 < ", perThousand)
	return drop(t, "ip daddr "+ip+chance, "ip saddr "+ip+chance)
}

// StallEtcd stops etcd for each of the times in turn, so that all the apiservers stall together.
func (c *Cluster) StallEtcd(t T, gap time.Duration, stalls ...time.Duration) {
	for _, lasts := range stalls {
		resume := c.Etcd.Members[0].Hang()
		time.Sleep(lasts)
		resume()
		Sleep(t, gap)
	}
}

// RequireNFTables skips or fails a test that could not drop packets.
func RequireNFTables(t T) string {
	t.Helper()
	for _, candidate := range []string{"nft", "/usr/sbin/nft"} {
		if path, err := exec.LookPath(candidate); err == nil && sandbox.Inside() {
			return path
		}
	}
	Lacks(t, "dropping packets needs nftables, and root or user namespaces")
	return ""
}

var tables atomic.Int32

// nft runs a script in the test's own network namespace, and returns its output.
func nft(t T, script string) string {
	t.Helper()
	out, err := exec.CommandContext(context.Background(), RequireNFTables(t), script).CombinedOutput()
	if err != nil {
		t.Fatalf("nft: %v: %s", err, out)
	}
	return string(out)
}

func drop(t T, matches ...string) (heal func()) {
	t.Helper()
	table := fmt.Sprintf("ip fault%d", tables.Add(1))
	nft(t, fmt.Sprintf("table %s { chain input { type filter hook input priority 0; %s drop; }; }", table, strings.Join(matches, " drop; ")))
	heal = sync.OnceFunc(func() { nft(t, "delete table "+table) })
	t.Cleanup(heal)
	return heal
}

// Heal ends every fault that is left, and waits until all the servers are ready and published.
func (c *Cluster) Heal(t T) {
	t.Helper()
	for _, s := range c.Servers {
		s.Signal(syscall.SIGCONT)
		if c.linked {
			s.EtcdLink.Delay(0)
			s.EtcdLink.cut.Store(false)
		}
		if !s.Running() {
			s.Start(t)
		}
	}
	var want []string
	for _, s := range c.Servers {
		s.AwaitReady(t)
		want = append(want, s.Advertised)
	}
	if slices.Contains(c.flags, "--endpoint-reconciler-type=none") {
		return
	}
	Eventually(t, "the apiservers are published", func() error {
		got, err := c.Servers[0].Published(t.Context())
		return Expect(slices.Equal(got, want), "got %v (%v), want %v", got, err, want)
	})
}
