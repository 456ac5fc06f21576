package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/etcd/etcdmember"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/server/controlplane"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/etcdsource"
	"github.com/apilb/apilb/internal/server/lease"
)

type discoveryOptions struct {
	kind               discovery.Kind
	servers            []string
	file               string
	dnsName, dnsServer string
	nodeSelector       string
}

func (o *discoveryOptions) addFlags(flags *pflag.FlagSet) {
	o.kind = discovery.KindEndpointSlice
	flags.Var(&o.kind, "discovery", "Where to find the apiservers: one of "+discovery.Choices+".")
	address.ListVar(flags, &o.servers, "static-servers", "For --discovery=static: the apiservers' addresses.")
	flags.StringVar(&o.file, "static-file", "", "For --discovery=static: a file with one apiserver a line. Reloaded when it changes.")
	flags.StringVar(&o.dnsName, "dns-name", "", "For --discovery=dns: NAME:PORT for A and AAAA records, or _SERVICE._tcp.NAME for SRV.")
	address.DialVar(flags, &o.dnsServer, "dns-server", "", "Host and port of the DNS server that resolves apiservers' names. Defaults to the system's.")
	flags.StringVar(&o.nodeSelector, "node-selector", "", "Label selector of the Nodes among which to look for an apiserver's node and zone.")
}

func (o *discoveryOptions) check(writeBack bool) error {
	if _, err := labels.Parse(o.nodeSelector); err != nil {
		return fmt.Errorf("--node-selector: %w", err)
	}
	switch static := o.kind == discovery.KindStatic; {
	case static && (len(o.servers) > 0) == (o.file != ""):
		return errors.New("--discovery=static needs either --static-servers or --static-file")
	case !static && (len(o.servers) > 0 || o.file != ""):
		return errors.New("--static-servers and --static-file need --discovery=static")
	case (o.kind == discovery.KindDNS) != (o.dnsName != ""):
		return errors.New("--discovery=dns and --dns-name must be given together")
	case writeBack && o.kind == discovery.KindEndpointSlice:
		return errors.New("--write-endpoints would read back what it wrote: set --discovery to lease, static or dns")
	case static:
		_, err := o.static()
		return err
	case o.kind == discovery.KindDNS:
		if err := discovery.CheckDNSName(o.dnsName); err != nil {
			return fmt.Errorf("--dns-name: %w", err)
		}
	}
	return nil
}

func (o *discoveryOptions) source(client kubernetes.Interface, namespace string) discovery.Source {
	resolver := discovery.NewResolver(o.dnsServer)
	switch o.kind {
	case discovery.KindLease:
		return lease.Source(client, namespace, lease.APIServer)
	case discovery.KindDNS:
		return discovery.Poll(func(ctx context.Context) ([]discovery.Member, error) { return resolver.Lookup(ctx, o.dnsName) })
	case discovery.KindStatic:
		return discovery.Poll(func(ctx context.Context) ([]discovery.Member, error) {
			members, err := o.static()
			if err != nil {
				return nil, err
			}
			return resolver.Resolve(ctx, members)
		})
	default:
		return discovery.EndpointSlice(client)
	}
}

func (o *discoveryOptions) static() (members []discovery.Member, err error) {
	flag := "--static-servers"
	if o.file != "" {
		flag = "--static-file"
		members, err = discovery.ReadStatic(o.file)
	} else {
		members, err = discovery.ParseStatic(strings.Join(o.servers, "\n"))
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return members, nil
}

type etcdOptions struct {
	servers []string
	tls     tlsfiles.Files
}

func (o *etcdOptions) addFlags(flags *pflag.FlagSet) {
	address.ListVar(flags, &o.servers, "etcd-servers", `URLs of any etcd members. If set, the members are published as the cluster "etcd".`)
	flags.StringVar(&o.tls.CA, "etcd-cafile", "", "CA of the etcd members' certificates.")
	flags.StringVar(&o.tls.Cert, "etcd-certfile", "", "Client certificate for etcd.")
	flags.StringVar(&o.tls.Key, "etcd-keyfile", "", "Key of the client certificate for etcd.")
}

func (o *etcdOptions) backend() (*controlplane.Backend, error) {
	if len(o.servers) == 0 {
		if o.tls != (tlsfiles.Files{}) {
			return nil, errors.New("--etcd-cafile, --etcd-certfile and --etcd-keyfile need --etcd-servers")
		}
		return nil, nil
	}
	if _, err := o.tls.Client(""); err != nil {
		return nil, fmt.Errorf("--etcd-cafile, --etcd-certfile or --etcd-keyfile: %w", err)
	}
	cluster, err := etcdmember.NewCluster(etcdmember.Config{Endpoints: o.servers, TLS: o.tls.Client})
	if err != nil {
		return nil, fmt.Errorf("--etcd-servers: %w", err)
	}
	return &controlplane.Backend{Source: etcdsource.Source(cluster), Checks: etcdsource.Checks(cluster)}, nil
}
