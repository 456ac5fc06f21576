package node

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/program/quickest"
)

// Pin is the hash of a CA's public key, as kubeadm join takes it.
type Pin [sha256.Size]byte

// ParsePin reads "sha256:HEX".
func ParsePin(text string) (Pin, error) {
	digits, prefixed := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), "sha256:")
	sum, err := hex.DecodeString(digits)
	if !prefixed || err != nil || len(sum) != sha256.Size {
		// Not quoted, since it may be the token that stands beside it.
		return Pin{}, errors.New("want sha256: and 64 hexadecimal digits, as kubeadm token create --print-join-command prints")
	}
	return Pin(sum), nil
}

func pinned(cas []*x509.Certificate, pins []Pin) []*x509.Certificate {
	return slices.DeleteFunc(slices.Clone(cas), func(ca *x509.Certificate) bool {
		return !slices.Contains(pins, sha256.Sum256(ca.RawSubjectPublicKeyInfo))
	})
}

func anyShared(cas, others []*x509.Certificate) bool {
	return slices.ContainsFunc(cas, func(ca *x509.Certificate) bool { return slices.ContainsFunc(others, ca.Equal) })
}

func poolOf(cas []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, ca := range cas {
		pool.AddCert(ca)
	}
	return pool
}

// verifying accepts only an apiserver of the cluster that has these CAs.
func verifying(cas []*x509.Certificate) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: poolOf(cas), ServerName: trust.SharedName}
}

// askAny is quickest.Answer, with each server's name in its error.
func askAny[T any](ctx context.Context, servers []string, ask func(ctx context.Context, server string) (T, error)) (T, error) {
	return quickest.Answer(ctx, 2*requestTimeout, servers, func(ctx context.Context, server string) (T, error) {
		value, err := ask(ctx, server)
		if err != nil {
			err = fmt.Errorf("%s: %w", server, err)
		}
		return value, err
	})
}

// fetchCAs gets the cluster's CAs as kubeadm join does. The first request carries no credential, and only a
// certificate with a pinned key is taken from its answer. The server must then prove itself against that.
func (p *pass) fetchCAs(ctx context.Context, servers []string, pins []Pin) ([]*x509.Certificate, error) {
	return askAny(ctx, servers, func(ctx context.Context, server string) ([]*x509.Certificate, error) {
		offered, err := p.clusterInfo(ctx, server, &tls.Config{MinVersion: tls.VersionTLS12, InsecureSkipVerify: true}) //nolint:gosec // See above.
		if apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
			return nil, fmt.Errorf("it does not give cluster-info to anonymous callers (%w): copy the cluster's ca.crt here, and give --certificate-authority in place of the hash", err)
		} else if err != nil {
			return nil, err
		}
		offered = pinned(offered, pins)
		if len(offered) == 0 {
			return nil, errors.New("its CA does not have that hash: take it from kubeadm token create --print-join-command")
		}
		return p.clusterInfo(ctx, server, verifying(offered))
	})
}

func (p *pass) clusterInfo(ctx context.Context, server string, config *tls.Config) ([]*x509.Certificate, error) {
	client, err := kubernetes.NewForConfig(p.clientConfig("https://"+server, config))
	if err != nil {
		return nil, err
	}
	info, err := client.CoreV1().ConfigMaps(metav1.NamespacePublic).Get(ctx, "cluster-info", metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if published, err := clientcmd.Load([]byte(info.Data["kubeconfig"])); err == nil {
		for _, cluster := range published.Clusters {
			return cert.ParseCertsPEM(cluster.CertificateAuthorityData)
		}
	}
	return nil, errors.New("its ConfigMap kube-public/cluster-info names no cluster")
}

// greet returns nil if any of the servers proves to be an apiserver of the cluster.
func (p *pass) greet(ctx context.Context, servers []string, cas []*x509.Certificate) error {
	_, err := askAny(ctx, servers, func(ctx context.Context, server string) (*x509.Certificate, error) {
		return p.handshake(ctx, server, cas)
	})
	return err
}

// handshake returns the certificate with which an apiserver of the cluster has proved itself.
func (p *pass) handshake(ctx context.Context, server string, cas []*x509.Certificate) (*x509.Certificate, error) {
	conn, err := p.Dial(ctx, "tcp", server)
	if err != nil {
		return nil, err
	}
	secure := tls.Client(conn, verifying(cas))
	defer secure.Close()
	if err := secure.HandshakeContext(ctx); err != nil {
		return nil, err
	}
	return secure.ConnectionState().PeerCertificates[0], nil
}

// published asks the cluster for its apiservers, as the kubelet. That may read Endpoints, but no EndpointSlice.
func (p *pass) published(ctx context.Context) ([]string, error) {
	k, err := p.readKubeconfig(kubeletConf)
	if err != nil {
		return nil, err
	}
	client, err := p.client(k)
	if err != nil {
		return nil, err
	}
	return publishedTo(ctx, client)
}

func publishedTo(ctx context.Context, client kubernetes.Interface) ([]string, error) {
	endpoints, err := client.CoreV1().Endpoints(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	var servers []string
	for _, subset := range endpoints.Subsets {
		for _, a := range subset.Addresses {
			for _, port := range subset.Ports {
				if server, err := address.HostPort(net.JoinHostPort(a.IP, strconv.Itoa(int(port.Port)))); err == nil {
					servers = append(servers, server)
				}
			}
		}
	}
	if len(servers) == 0 {
		return nil, errors.New("the Endpoints default/kubernetes has no address")
	}
	return servers, nil
}

func (p *pass) client(k kubeconfig) (*kubernetes.Clientset, error) {
	config, err := p.connect(k)
	if err != nil {
		return nil, err
	}
	return kubernetes.NewForConfig(config)
}
