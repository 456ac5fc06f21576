// Package cluster runs etcd and real kube-apiservers on loopback, with named
// faults, and starts apilb's own programs against them. It needs Linux.
//
// An apiserver never publishes a loopback address, so each binds one and
// advertises another from 192.0.2.0/24, which AddressMap leads back from.
package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/sandbox"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

const (
	// SharedName is in every apiserver's certificate.
	SharedName = "kubernetes.default.svc"
	// maxServers is how many addresses the map covers.
	maxServers = 180
)

// Cluster is a running control plane.
type Cluster struct {
	// Servers are the apiservers that should be running.
	Servers []*APIServer
	Etcd    *Etcd
	CA      *testpki.Pair
	CAFile  string
	// SigningKeyFile signs ServiceAccount tokens.
	SigningKeyFile string
	// Token is that of the user "tester", a cluster-admin who is subject to priority and fairness.
	Token string

	t          T
	dir        string
	adminToken string
	flags      []string
	linked     bool
	// keys is nil except after StartWithDependencies.
	keys *keyring
}

// APIServer is one kube-apiserver.
type APIServer struct {
	*Process
	// IP and Address are where it listens, and Advertised what it publishes.
	IP, Address, Advertised string
	// EtcdLink carries its traffic to etcd. It is nil after StartUnlinked.
	EtcdLink *Link
	// Admin talks to this server alone.
	Admin kubernetes.Interface

	cluster  *Cluster
	certFile string
	// dependencies is nil except after StartWithDependencies.
	dependencies *dependencies
}

// Start runs a cluster until the test ends. The flags go to every apiserver.
func Start(t T, servers int, flags ...string) *Cluster {
	return start(t, &Cluster{linked: true}, servers, flags)
}

// StartUnlinked is Start for a test with a fleet of clients, and no faults of etcd. A link runs in
// this process, where it would wait its turn among the clients, and etcd would seem lost whenever they are busy.
func StartUnlinked(t T, servers int) *Cluster { return start(t, &Cluster{}, servers, nil) }

func start(t T, c *Cluster, servers int, flags []string) *Cluster {
	c.t, c.dir, c.CA, c.Token, c.adminToken = t, Dir(t), testpki.NewCA("kubernetes"), rand.Text(), rand.Text()
	c.Etcd = StartEtcd(t, 1, nil)
	c.CAFile, _ = c.CA.Write(c.dir, "ca")
	_, signer := testpki.NewCA("service-accounts").Write(c.dir, "sa")
	c.SigningKeyFile = signer
	c.flags = append([]string{
		"--secure-port=6443", "--client-ca-file=" + c.CAFile, "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/24",
		"--token-auth-file=" + File(t, "tokens.csv", fmt.Appendf(nil, "%s,admin,1,system:masters\n%s,tester,2\n", c.adminToken, c.Token)),
		"--service-account-issuer=https://" + SharedName, "--service-account-key-file=" + signer, "--service-account-signing-key-file=" + signer,
		"--disable-admission-plugins=ServiceAccount", "--feature-gates=WatchList=true,CBORServingAndStorage=true",
		"--kubelet-preferred-address-types=InternalIP",
	}, flags...)

	// The first makes the cluster's objects, which the others would race to do.
	c.launch(t).AwaitReady(t)
	for range servers - 1 {
		c.launch(t)
	}
	_, err := c.Servers[0].Admin.RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "tester"},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: "User", Name: "tester"}},
	}, metav1.CreateOptions{})
	Must(t, err)
	c.Heal(t)
	return c
}

// launched counts the apiservers of all clusters, so that no two share an address.
var launched atomic.Int32

func (c *Cluster) launch(t T) *APIServer {
	n := int(launched.Add(1))
	Must(t, Expect(n <= maxServers, "one run can start only %d apiservers", maxServers))
	name, ip, advertised := fmt.Sprintf("apiserver-%d", n), IP(10+n), fmt.Sprintf("192.0.2.%d", 10+n)
	s := &APIServer{IP: ip, Address: ip + ":6443", Advertised: advertised + ":6443", cluster: c}
	owner, etcd := OwnedBy(c.t, t), c.Etcd.Members[0].Address
	if c.linked {
		s.EtcdLink = NewLink(owner, Address(IP(2)), etcd)
		etcd = s.EtcdLink.Address
	}
	// As with kubeadm, the certificate has the server's own address and the shared names.
	cert, key := c.CA.Issue(name, ip, advertised, "kubernetes", "kubernetes.default", SharedName).Write(c.dir, name)
	s.certFile = cert
	var own []string
	if c.keys != nil {
		s.dependencies, own = c.startDependencies(owner, len(c.Servers))
	}
	s.Process = Spawn(owner, name, slices.Concat([]string{
		Program(t, programs.APIServer), "--bind-address=" + ip, "--advertise-address=" + advertised,
		"--etcd-servers=http://" + etcd, "--tls-cert-file=" + cert, "--tls-private-key-file=" + key,
	}, c.flags, own)...)
	config := c.Config(s.Address)
	config.BearerToken, config.Timeout, config.NextProtos = c.adminToken, 20*time.Second, []string{"http/1.1"}
	s.Admin = kubernetes.NewForConfigOrDie(config)
	c.Servers = append(c.Servers, s)
	return s
}

// Join adds an apiserver at a new address, and waits until it is ready.
func (c *Cluster) Join(t T) *APIServer {
	s := c.launch(t)
	s.AwaitReady(t)
	return s
}

// Retire stops an apiserver for good.
func (c *Cluster) Retire(t T, s *APIServer) {
	s.Shutdown(t)
	c.Servers = slices.DeleteFunc(slices.Clone(c.Servers), func(other *APIServer) bool { return other == s })
}

// Ready returns nil if the server says that it is.
func (s *APIServer) Ready(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	return s.Admin.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
}

// AwaitReady waits for /readyz.
func (s *APIServer) AwaitReady(t T) {
	t.Helper()
	s.Await(t, "is ready", func() error { return s.Ready(t.Context()) })
}

// Published returns the addresses in the kubernetes EndpointSlice.
func (s *APIServer) Published(ctx context.Context) ([]string, error) {
	members, err := discovery.Published(ctx, s.Admin)
	return discovery.Addresses(members), err
}

// Namespace makes a new namespace, and returns its name.
func (c *Cluster) Namespace(t T) string {
	ns, err := c.Servers[0].Admin.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}, metav1.CreateOptions{})
	Must(t, err)
	return ns.Name
}

// Config returns the tester's config for a "host:port". Clients made from it share no connection with others.
func (c *Cluster) Config(hostPort string) *rest.Config {
	config := &rest.Config{
		Host: "https://" + hostPort, BearerToken: c.Token, QPS: -1, WarningHandler: rest.NoWarnings{},
		TLSClientConfig: rest.TLSClientConfig{CAData: c.CA.Cert},
		Dial:            (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext,
	}
	if !strings.HasSuffix(hostPort, ":6443") {
		// It is a proxy's address, which is in no certificate.
		config.ServerName = SharedName
	}
	return config
}

// URLs lists the apiservers.
func (c *Cluster) URLs() []string {
	var urls []string
	for _, s := range c.Servers {
		urls = append(urls, "https://"+s.Address)
	}
	return urls
}

// Kubeconfig writes the tester's kubeconfig for the first server, and returns its path.
func (c *Cluster) Kubeconfig(t T) string { return c.KubeconfigFor(t, c.Servers[0], c.Token) }

// KubeconfigFor writes a kubeconfig, and returns its path.
func (c *Cluster) KubeconfigFor(t T, s *APIServer, token string) string {
	path := filepath.Join(Dir(t), "kubeconfig")
	Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		CurrentContext: "test",
		Contexts:       map[string]*clientcmdapi.Context{"test": {Cluster: "test", AuthInfo: "tester"}},
		Clusters:       map[string]*clientcmdapi.Cluster{"test": {Server: "https://" + s.Address, CertificateAuthority: c.CAFile}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"tester": {Token: token}},
	}, path))
	return path
}

// AddressMap is the flag that leads from every advertised address to loopback.
func AddressMap() string {
	var pairs []string
	for host := 11; host <= 10+maxServers; host++ {
		pairs = append(pairs, fmt.Sprintf("192.0.2.%d=%s", host, IP(host)))
	}
	return "--address-map=" + strings.Join(pairs, ",")
}

// ServeAdvertised makes the advertised addresses work with no map, until the test ends.
func (c *Cluster) ServeAdvertised(t T) {
	t.Helper()
	release, err := sandbox.Claim(netip.MustParseAddr("192.0.2.1"))
	if err != nil {
		Lacks(t, "cannot take the advertised addresses: %v", err)
	}
	t.Cleanup(func() { Must(t, release()) })
	for _, s := range c.Servers {
		NewLink(t, s.Advertised, s.Address)
	}
}

// AnsweredBy names the server that sent a response. It goes by the certificate, so it works through any proxy.
func AnsweredBy(resp *http.Response) string {
	if resp == nil || resp.TLS == nil {
		return ""
	}
	return resp.TLS.PeerCertificates[0].Subject.CommonName
}
