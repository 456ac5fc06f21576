package node

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// serversWithoutName returns the apiservers whose certificates lack the new endpoint's host.
func (c *endpointChange) serversWithoutName(ctx context.Context, client kubernetes.Interface) (lacking []string, err error) {
	servers, err := publishedTo(ctx, client)
	if err != nil {
		return nil, err
	}
	// One that is down is not published, and would come back with its old certificate.
	pods, err := client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=kube-apiserver"})
	if err != nil {
		return nil, err
	}
	for _, pod := range pods.Items {
		if server, err := address.HostPort(pod.Annotations[advertiseAnnotation]); err == nil {
			servers = append(servers, server)
		}
	}
	for _, server := range slices.Compact(slices.Sorted(slices.Values(append(servers, c.record.Local)))) {
		if has, err := c.servesName(ctx, server); err != nil {
			return nil, fmt.Errorf("the certificate of the apiserver %s cannot be checked (%w): start it, or delete its Node if it is gone for good", server, err)
		} else if !has {
			lacking = append(lacking, server)
		}
	}
	return lacking, nil
}

func (c *endpointChange) servesName(ctx context.Context, server string) (bool, error) {
	cas, err := c.nodeCAs()
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	leaf, err := c.handshake(ctx, server, cas)
	return err == nil && leaf.VerifyHostname(address.HostOf(c.Endpoint)) == nil, err
}

// addNameToCertificate returns once this node's apiserver serves the new certificate, for which it needs no restart.
func (c *endpointChange) addNameToCertificate(ctx context.Context) error {
	host := address.HostOf(c.Endpoint)
	chain, err := c.readCerts(apiserverCert)
	if err != nil {
		return err
	}
	if chain[0].VerifyHostname(host) != nil {
		old, _ := cert.EncodeCertificates(chain...) // They have just been parsed.
		text, err := c.withName(chain, host)
		if err != nil {
			return fmt.Errorf("cannot add %s to %s: %w; have your CA issue it again with that name, and repeat this", host, apiserverCert, err)
		}
		if err := c.replaceFile(apiserverCert, old, text); err != nil {
			return err
		}
	}
	if c.DryRun {
		return nil
	}
	err = wait.PollUntilContextTimeout(ctx, time.Second, c.Patience, true, func(ctx context.Context) (bool, error) {
		has, _ := c.servesName(ctx, c.record.Local)
		return has, nil
	})
	if err != nil {
		return fmt.Errorf("the apiserver does not serve %s yet (%w): restart it, and repeat this", apiserverCert, err)
	}
	return nil
}

// withName changes nothing else. The key stays, so that a single file is replaced, and so does the expiry, which kubeadm's other certificates share.
func (c *endpointChange) withName(chain []*x509.Certificate, host string) ([]byte, error) {
	cas, err := c.readCerts(clusterCA)
	if err != nil {
		return nil, err
	}
	ca, err := c.signer(cas)
	if err != nil {
		return nil, err
	}
	if chain[0].CheckSignatureFrom(ca.cert) != nil {
		return nil, fmt.Errorf("it was not signed with %s", clusterCAKey)
	}
	template := *chain[0]
	template.SerialNumber = nil
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = append(slices.Clip(template.IPAddresses), ip)
	} else {
		template.DNSNames = append(slices.Clip(template.DNSNames), host)
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, ca.cert, template.PublicKey, ca.key)
	if err != nil {
		return nil, err
	}
	return cert.EncodeCertificates(append([]*x509.Certificate{{Raw: der}}, chain[1:]...)...)
}
