package node

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/testutil/simnet"
)

const (
	first, second = "192.0.2.11:6443", "192.0.2.12:6443"
	balancer      = "192.0.2.1:8443"
	day           = 24 * time.Hour
)

func must[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}

// authority is a cluster's CA. Like kubeadm's, it lasts ten years, and what it issues, one.
type authority struct {
	signer
	text []byte
}

func newAuthority() *authority {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	ca := must(cert.NewSelfSignedCACert(cert.Config{CommonName: "kubernetes"}, key))
	return &authority{signer{ca, key}, must(cert.EncodeCertificates(ca))}
}

func (a *authority) pins() []Pin { return []Pin{sha256.Sum256(a.cert.RawSubjectPublicKeyInfo)} }

// sign returns a certificate with its key.
func (a *authority) sign(name string) []byte {
	return a.signFor(name, net.IP{127, 0, 0, 1}, net.IP{192, 0, 2, 1}, net.IP{192, 0, 2, 11})
}

func (a *authority) signFor(name string, addresses ...net.IP) []byte {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	der := must(x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: time.Now(), NotAfter: time.Now().Add(365 * day),
		DNSNames: []string{trust.SharedName}, IPAddresses: addresses,
	}, a.cert, key.Public(), a.key))
	return append(must(cert.EncodeCertificates(&x509.Certificate{Raw: der})), must(keyutil.MarshalPrivateKeyToPEM(key))...)
}

// rig is a node in a folder, with stand-ins for systemd, the kubelet, the proxy and the cluster.
type rig struct {
	Node
	t       *testing.T
	options Options
	changes []string
	// fuse counts down at each change, and after each systemctl that makes one. At zero, the program is killed.
	fuse int

	mu sync.Mutex
	ca *authority
	// advertised is the CA that cluster-info gives, if not ca.
	advertised      *authority
	up              map[string]bool
	active, enabled map[string]bool
	// uses is the running kubelet's kubeconfig.
	uses string
	// allergic keeps the kubelet from working with the proxy, and deaf has its unit ignore our file.
	allergic, deaf bool
	renewed        time.Time
	applied        []string
	// otherUnit has the kubelet's unit lack kubeadm's variable.
	otherUnit bool
	// objects are the cluster's, by their paths.
	objects map[string]map[string]any
	// versions are by apiserver, where they are not the kubelet's. serving gives, likewise, a certificate with its key.
	versions map[string]string
	serving  map[string]func() []byte
	// closed keeps cluster-info from anonymous callers.
	closed bool

	// clusterIP is the kubernetes Service's, and policies are the items of the list of NetworkPolicies.
	clusterIP, policies string
	// table and address are what apilb-pods.service leaves in the kernel, and unreached the elements of that set.
	table, address bool
	unreached      string
	// noNFT takes nft away.
	noNFT bool
}

func simulate(t *testing.T, body func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, ca: newAuthority(), up: map[string]bool{first: true, second: true, balancer: true}, active: map[string]bool{}, enabled: map[string]bool{}}
		r.clusterIP, r.objects, r.versions, r.serving = "10.96.0.1", map[string]map[string]any{}, map[string]string{}, map[string]func() []byte{}
		r.create(ownNode, "status: {nodeInfo: {kubeletVersion: v1.35.2}}")
		network, site := simnet.New(1), &simnet.Site{}
		client, far := network.Host("10.0.0.1", site), network.Host("10.0.0.2", site)
		secure, plain := map[string]net.Listener{}, far.Listen()
		server := &http.Server{Handler: http.HandlerFunc(r.serve), ErrorLog: log.New(io.Discard, "", 0)}
		for _, address := range []string{first, second, balancer, Endpoint} {
			listener := far.Listen()
			secure[address] = listener
			certificate := func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) { return r.certificate(address, hello) }
			go func() { _ = server.Serve(tls.NewListener(listener, &tls.Config{GetCertificate: certificate})) }()
		}
		go func() { _ = server.Serve(plain) }()
		defer time.Sleep(time.Minute)
		defer server.Close()
		r.Node = Node{
			Root: t.TempDir(), Patience: DefaultPatience, Systemctl: r.systemctl, Run: r.run,
			Say: func(change string) { r.burn(); r.changes = append(r.changes, change) },
			Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
				r.mu.Lock()
				proxies := r.active[proxyUnit] && (r.up[first] || r.up[second])
				up, metrics := r.up[address] || address == Endpoint && proxies, address == proxyMetrics && proxies
				r.mu.Unlock()
				switch {
				case up:
					return client.Dial(ctx, network, cmp.Or(secure[address], secure[first]).Addr().String())
				case metrics:
					return client.Dial(ctx, network, plain.Addr().String())
				}
				return nil, syscall.ECONNREFUSED
			},
		}
		for _, dir := range []string{"/run/systemd/system", unitDir, localBin, "/var/lib", "/etc/default", "/var/lib/kubelet", "/proc/7"} {
			must(0, os.MkdirAll(r.path(dir), 0o755))
		}
		r.put("/download/apilb", []byte("apilb 1"))
		r.put("/download/apilb-proxy", []byte("apilb-proxy 1"))
		r.put("/download/xds-server", []byte("xds-server 1"))
		r.options = Options{APILB: r.path("/download/apilb"), Proxy: r.path("/download/apilb-proxy"), XDSServer: r.path("/download/xds-server")}
		body(r)
	})
}

func (r *rig) put(name string, content []byte) {
	must(0, os.MkdirAll(filepath.Dir(r.path(name)), 0o755))
	must(0, os.WriteFile(r.path(name), content, 0o640))
}

func (r *rig) text(name string) string {
	text, _ := os.ReadFile(r.path(name))
	return string(text)
}

func (r *rig) set(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}

// join does what kubeadm join would.
func (r *rig) join(server string) {
	r.put(clusterCA, r.ca.text)
	r.put(kubeletCert, r.ca.sign("system:node:n"))
	r.put(kubeletConf, writeKubeconfig(&clientcmdapi.Cluster{Server: "https://" + server, CertificateAuthorityData: r.ca.text},
		&clientcmdapi.AuthInfo{ClientCertificate: kubeletCert, ClientKey: kubeletCert}))
	r.set(r.startKubelet)
}

// initialize does what kubeadm init would.
func (r *rig) initialize(endpoint string) {
	r.put(clusterCAKey, must(keyutil.MarshalPrivateKeyToPEM(r.ca.key)))
	r.put(apiserverCert, r.ca.sign("kube-apiserver"))
	admin := r.ca.sign("kubernetes-admin")
	r.put(adminConf, writeKubeconfig(&clientcmdapi.Cluster{Server: "https://" + endpoint, CertificateAuthorityData: r.ca.text},
		&clientcmdapi.AuthInfo{ClientCertificateData: admin, ClientKeyData: admin}))
	r.put(apiserverManifest, []byte("metadata:\n  annotations:\n    kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint: "+first+"\n"))
	r.join(first)
}

// reset does what kubeadm reset would.
func (r *rig) reset() {
	must(0, errors.Join(os.RemoveAll(r.path("/etc/kubernetes")), os.RemoveAll(r.path("/var/lib/kubelet")), os.Mkdir(r.path("/var/lib/kubelet"), 0o755)))
	r.set(func() { r.uses = "" })
}

func (r *rig) startKubelet() {
	r.uses = kubeletConf
	if value, set := strings.CutPrefix(r.text(movedEnv), "KUBELET_KUBECONFIG_ARGS=--kubeconfig="); set && !r.deaf && r.text(unitDir+"/kubelet.service.d/20-apilb.conf") != "" {
		r.uses = strings.TrimSpace(value)
	}
	r.put("/proc/7/cmdline", []byte("kubelet\x00--kubeconfig="+r.uses+"\x00"))
}

func (r *rig) kubeletWorks() bool {
	return r.uses == kubeletConf || r.uses == movedConf && !r.allergic && r.active[proxyUnit] && r.enabled[proxyUnit] && strings.Contains(r.text(movedConf), servingca.Name)
}

type killed struct{}

func (r *rig) burn() {
	r.fuse--
	if r.fuse == 0 {
		panic(killed{})
	}
}

// killAt runs a command, and reports whether it had that many steps.
func (r *rig) killAt(step int, command func()) (wasKilled bool) {
	r.fuse = step
	defer func() {
		cause := recover()
		_, wasKilled = cause.(killed)
		if cause != nil && !wasKilled {
			panic(cause)
		}
		r.fuse = 0
	}()
	command()
	return false
}

func (r *rig) systemctl(_ context.Context, args ...string) (string, error) {
	if args[0] != "show" && args[0] != "is-active" {
		defer r.burn()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	verb, unit := args[0], args[len(args)-1]
	switch verb {
	case "daemon-reload":
	case "show":
		if strings.Contains(args[1], "ExecStart") {
			return map[bool]string{false: "ExecStart={ argv[]=kubelet $KUBELET_KUBECONFIG_ARGS }", true: "ExecStart={ argv[]=kubelet $KUBELET_ARGS }"}[r.otherUnit], nil
		}
		return map[bool]string{true: "7\n", false: "0\n"}[r.uses != ""], nil
	case "try-restart":
		if r.uses != "" {
			r.startKubelet()
		}
	case "is-active":
		if !r.active[unit] {
			return "inactive", errors.New("exit status 3")
		}
	default:
		if r.text(unitDir+"/"+unit) == "" {
			return "no such unit", errors.New("exit status 1")
		}
		if verb == "enable" || verb == "disable" {
			r.enabled[unit] = verb == "enable"
			if args[1] != "--now" {
				break
			}
		}
		if unit == proxySocket && verb != "disable" && !r.active[unit] && r.active[proxyUnit] {
			return "its service is already active", errors.New("exit status 1")
		}
		r.active[unit] = verb != "stop" && verb != "disable"
		if unit == podsUnit && r.active[unit] {
			r.table, r.address = true, true
		}
		if unit == proxyUnit && r.active[unit] && strings.Contains(r.text("/etc/default/apilb-proxy"), servingDir) {
			must(servingca.Open(r.path(servingDir)))
		}
	}
	return "", nil
}

// run stands in for nft and ip.
func (r *rig) run(_ context.Context, input, program string, args ...string) (string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	const listing = `{"nftables": [{"metainfo": {}}, {"set": {"elem": [%s]}}]}`
	switch command := program + " " + strings.Join(args, " "); {
	case program == "nft" && r.noNFT:
		return "", exec.ErrNotFound
	case command == "ip -Version" || args[0] == "--check":
	case strings.HasPrefix(command, "ip address flush dev lo to "):
		r.address = false
	case strings.HasSuffix(input, "delete table inet apilb\n"):
		r.table = false
	case !r.table:
		return "", errors.New("no such table")
	case strings.HasSuffix(command, " unreached"):
		return fmt.Sprintf(listing, r.unreached), nil
	case r.active[podsUnit] && r.active[proxyUnit] && strings.Contains(r.text("/etc/default/apilb-proxy"), "--pod-listen="):
		return fmt.Sprintf(listing, `{"elem": {"val": 443, "expires": 4}}`), nil
	default:
		return fmt.Sprintf(listing, ""), nil
	}
	return "", nil
}

func (r *rig) certificate(address string, hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if hello.ServerName == servingca.Name {
		return must(servingca.Open(r.path(servingDir))).Certificate(hello)
	}
	text := r.ca.sign("kube-apiserver")
	if own := r.serving[address]; own != nil {
		text = own()
	}
	return new(must(tls.X509KeyPair(text, text))), nil
}

func (r *rig) serve(w http.ResponseWriter, req *http.Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	switch path := req.URL.Path; {
	case r.serveObjects(w, req):
	case path == "/version":
		fmt.Fprintf(w, `{"gitVersion": %q}`, cmp.Or(r.versions[req.Host], "v1.35.0"))
	case r.closed && strings.HasSuffix(path, "/cluster-info"):
		w.WriteHeader(http.StatusUnauthorized)
	case path == "/metrics" || path == "/readyz":
		fmt.Fprint(w, "\napilb_client_xds_connected 1\n")
	case path == "/api/v1/namespaces/kube-public/configmaps/cluster-info":
		ca := r.ca
		if r.advertised != nil {
			ca = r.advertised
		}
		config := writeKubeconfig(&clientcmdapi.Cluster{CertificateAuthorityData: ca.text}, &clientcmdapi.AuthInfo{})
		fmt.Fprintf(w, `{"data": {"kubeconfig": %s}}`, must(json.Marshal(string(config))))
	case path == "/api/v1/namespaces/default/endpoints/kubernetes":
		fmt.Fprint(w, `{"subsets": [{"addresses": [{"ip": "192.0.2.11"}, {"ip": "192.0.2.12"}], "ports": [{"port": 6443}]}]}`)
	case path == "/api/v1/namespaces/default/services/kubernetes":
		fmt.Fprintf(w, `{"spec": {"clusterIP": %q, "ports": [{"port": 443}]}}`, r.clusterIP)
	case path == "/apis/networking.k8s.io/v1/networkpolicies":
		fmt.Fprintf(w, `{"items": [%s]}`, r.policies)
	case path == "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n":
		if r.kubeletWorks() {
			r.renewed = time.Now()
		}
		fmt.Fprintf(w, `{"spec": {"renewTime": %s}}`, must(json.Marshal(metav1.NewMicroTime(r.renewed))))
	default:
		http.NotFound(w, req)
	}
}

// state describes all of the node that an uninstall must restore.
func (r *rig) state() string {
	var lines []string
	must(0, filepath.WalkDir(r.Root, func(path string, entry fs.DirEntry, err error) error {
		if name := strings.TrimPrefix(path, r.Root); err == nil && name != lockFile {
			target, _ := os.Readlink(path)
			lines = append(lines, fmt.Sprintf("%s %s %s %s", name, must(entry.Info()).Mode(), target, digest(r.text(name))))
		}
		return err
	}))
	for _, unit := range slices.Sorted(maps.Keys(r.enabled)) {
		if r.active[unit] || r.enabled[unit] {
			lines = append(lines, fmt.Sprint(unit, r.active[unit], r.enabled[unit]))
		}
	}
	return strings.Join(append(lines, fmt.Sprint("table ", r.table, ", address ", r.address)), "\n")
}

func (r *rig) wantState(want string) {
	r.t.Helper()
	if got := r.state(); got != want {
		r.t.Fatalf("the node is:\n%s\nwant:\n%s\nafter:\n%s", got, want, strings.Join(r.changes, "\n"))
	}
}

// want checks that an error has each of the texts, or is nil if none is given.
func (r *rig) want(err error, texts ...string) {
	r.t.Helper()
	if (err == nil) != (len(texts) == 0) || slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(err.Error(), text) }) {
		r.t.Fatalf("got the error %v, want %q, after:\n%s", err, texts, strings.Join(r.changes, "\n"))
	}
}

func (r *rig) install(servers ...string) error {
	r.changes, r.options.APIServers = nil, servers
	_, err := r.Install(r.t.Context(), r.options)
	return err
}

func (r *rig) uninstall() error { return r.Uninstall(r.t.Context(), false) }

func (r *rig) maintain() error {
	r.changes = nil
	return r.maintainOnce(r.t.Context(), false)
}

// status returns the findings that are not OK.
func (r *rig) status() error {
	findings, err := r.Status(r.t.Context())
	for _, f := range findings {
		if !f.OK {
			err = errors.Join(err, errors.New(f.Part+": "+f.Detail))
		}
	}
	return err
}

func (r *rig) wantKubelet(uses string) {
	r.t.Helper()
	if r.uses != uses || !r.kubeletWorks() {
		r.t.Fatalf("the kubelet uses %q (works: %t), want %s, after:\n%s", r.uses, r.kubeletWorks(), uses, strings.Join(r.changes, "\n"))
	}
}

// wantRestarts checks which units the last command restarted.
func (r *rig) wantRestarts(want ...string) {
	r.t.Helper()
	var got []string
	for _, change := range r.changes {
		if _, unit, found := strings.Cut(change, "restart "); found {
			got = append(got, unit)
		}
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("restarted %q, want %q", got, want)
	}
}
