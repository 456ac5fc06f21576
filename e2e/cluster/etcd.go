package cluster

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// Etcd is an etcd cluster.
type Etcd struct {
	// Members are all that were ever started.
	Members []*EtcdMember
	// TLS is a client's config, or nil for plaintext.
	TLS *tls.Config

	ca    *testpki.Pair
	token string
}

// EtcdMember is one etcd process.
type EtcdMember struct {
	*Process
	// Address and URL are for clients.
	Address, URL string
	PeerURL      string
	// Client talks to this member alone.
	Client *clientv3.Client
	name   string
	// peerLink carries all that its peers send to PeerURL.
	peerLink *Link
}

var etcdMembers atomic.Int32

// StartEtcd runs a cluster until the test ends. With a CA, clients need mutual TLS.
func StartEtcd(t T, size int, ca *testpki.Pair) *Etcd {
	e := &Etcd{ca: ca, token: rand.Text()}
	if ca != nil {
		e.TLS = ca.Config(ca.Issue("client"))
	}
	var peers []string
	for range size {
		m := e.Plan()
		peers = append(peers, m.name+"="+m.PeerURL)
	}
	for _, m := range e.Members {
		e.start(t, m, "new", peers)
	}
	for _, m := range e.Members {
		m.AwaitReady(t)
	}
	return e
}

// Plan chooses a new member's name and addresses. The name has dots, as a node's may.
func (e *Etcd) Plan() *EtcdMember {
	n := int(etcdMembers.Add(1))
	m := &EtcdMember{name: fmt.Sprintf("cp%d.example", n), Address: Address(IP(200 + n%50))}
	m.URL, m.PeerURL = "http://"+m.Address, "http://"+Address(IP(7))
	if e.ca != nil {
		m.URL = "https://" + m.Address
	}
	e.Members = append(e.Members, m)
	return m
}

// Join starts a planned member that the cluster has been told of.
func (e *Etcd) Join(t T, m *EtcdMember, added *clientv3.MemberAddResponse) {
	var peers []string
	for _, other := range added.Members {
		if other.GetID() == added.Member.GetID() {
			other.Name = m.name
		}
		peers = append(peers, other.GetName()+"="+other.GetPeerURLs()[0])
	}
	e.start(t, m, "existing", peers)
	m.AwaitPort(t, m.Address)
}

func (e *Etcd) start(t T, m *EtcdMember, state string, peers []string) {
	dir, listen := Dir(t), Address(IP(7))
	m.peerLink = NewLink(t, strings.TrimPrefix(m.PeerURL, "http://"), listen)
	args := []string{
		Program(t, programs.Etcd), "--name=" + m.name, "--data-dir=" + filepath.Join(dir, "data"), "--log-level=warn",
		"--listen-client-urls=" + m.URL, "--advertise-client-urls=" + m.URL,
		"--listen-peer-urls=http://" + listen, "--initial-advertise-peer-urls=" + m.PeerURL,
		"--initial-cluster=" + strings.Join(peers, ","), "--initial-cluster-state=" + state, "--initial-cluster-token=" + e.token,
		// Only processes are killed here, and the page cache outlives them.
		"--unsafe-no-fsync",
		// This check makes each change of membership wait five seconds.
		"--strict-reconfig-check=false",
	}
	if e.ca != nil {
		ca, _ := e.ca.Write(dir, "ca")
		cert, key := e.ca.Issue(m.name, "localhost", strings.Split(m.Address, ":")[0]).Write(dir, "server")
		args = append(args, "--client-cert-auth", "--trusted-ca-file="+ca, "--cert-file="+cert, "--key-file="+key)
	}
	m.Process = Spawn(t, m.name, args...)
	var err error
	m.Client, err = clientv3.New(clientv3.Config{Endpoints: []string{m.URL}, TLS: e.TLS, Logger: zap.NewNop()})
	Must(t, err)
	t.Cleanup(func() { m.Client.Close() })
}

// Move restarts the member with its data, at another port for clients.
func (m *EtcdMember) Move(t T) {
	m.Kill()
	old := m.Address
	m.Address = Address(address.HostOf(old))
	m.URL = strings.Replace(m.URL, old, m.Address, 1)
	for i, arg := range m.Args {
		m.Args[i] = strings.Replace(arg, old, m.Address, 1)
	}
	m.Start(t)
	m.Client.SetEndpoints(m.URL)
	m.AwaitReady(t)
}

// AwaitReady waits until the member can read through the quorum.
func (m *EtcdMember) AwaitReady(t T) {
	m.AwaitPort(t, m.Address)
	m.Await(t, "serves", func() error {
		m.Client.ActiveConnection().ResetConnectBackoff()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := m.Client.Get(ctx, "health")
		return err
	})
}

// Roles waits for a leader, and returns it and the other members that run.
func (e *Etcd) Roles(t T) (leader *EtcdMember, followers []*EtcdMember) {
	Eventually(t, "etcd has a leader", func() error {
		leader, followers = nil, nil
		for _, m := range e.Members {
			if m.Process == nil || !m.Running() {
				continue
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			status, err := m.Client.Status(ctx, m.URL)
			cancel()
			if err == nil && status.Leader == status.Header.GetMemberId() {
				leader = m
			} else if err == nil {
				followers = append(followers, m)
			}
		}
		return Expect(leader != nil, "none says so")
	})
	return leader, followers
}

// Partition cuts a member off from its peers, but not from its clients, until the returned function is called.
func (e *Etcd) Partition(t T, m *EtcdMember) (heal func()) {
	status, err := m.Client.Status(t.Context(), m.URL)
	Must(t, err)
	set := func(id string) {
		for _, other := range e.Members {
			other.peerLink.cutSender.Store(&id)
		}
	}
	set(fmt.Sprintf("%x", status.Header.GetMemberId()))
	rejoin := m.peerLink.Cut()
	return func() {
		set("")
		rejoin()
	}
}

// URLs lists the client URLs of all the members.
func (e *Etcd) URLs() []string {
	var urls []string
	for _, m := range e.Members {
		urls = append(urls, m.URL)
	}
	return urls
}
