// Command etcd-remove-member does what Cluster API does before it deletes a
// control-plane machine: it moves etcd's leadership off the machine's member,
// and then removes the member. It reaches etcd by port-forward, through any apiserver.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/etcdlb"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	var options clientlb.Options
	options.AddFlags(pflag.CommandLine)
	namespace := pflag.String("namespace", "kube-system", "Namespace of the etcd pods.")
	caFile := pflag.String("cacert", "/etc/kubernetes/pki/etcd/ca.crt", "etcd's CA.")
	certFile := pflag.String("cert", "/etc/kubernetes/pki/apiserver-etcd-client.crt", "Client certificate for etcd.")
	keyFile := pflag.String("key", "/etc/kubernetes/pki/apiserver-etcd-client.key", "Its key.")
	pflag.Parse()
	if pflag.NArg() != 1 {
		return errors.New("usage: etcd-remove-member [flags] MEMBER")
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	var cas *x509.CertPool
	pair, err := tls.LoadX509KeyPair(*certFile, *keyFile)
	if err == nil {
		cas, err = cert.NewPool(*caFile)
	}
	if err != nil {
		return err
	}
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(clientcmd.NewDefaultClientConfigLoadingRules(), nil)
	lb, err := clientlb.NewFromClientConfig(ctx, kubeconfig, options)
	if err != nil {
		return err
	}
	defer lb.Close()
	etcd, err := etcdlb.New(ctx, etcdlb.Options{
		Selector: "component=etcd", PodNamespace: *namespace, Kubernetes: lb.Config(),
		TLS: &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: cas, Certificates: []tls.Certificate{pair}},
	})
	if err != nil {
		return err
	}
	defer etcd.Close()
	return remove(ctx, etcd, pflag.Arg(0))
}

func remove(ctx context.Context, etcd *clientv3.Client, name string) error {
	list, err := etcd.MemberList(etcdlb.WithLeader(ctx))
	if err != nil {
		return err
	}
	i := slices.IndexFunc(list.Members, func(m *etcdserverpb.Member) bool { return m.Name == name })
	if i < 0 {
		return fmt.Errorf("no member is named %q", name)
	}
	leaving := list.Members[i]
	if list.Header.MemberId == leaving.ID {
		j := slices.IndexFunc(list.Members, func(m *etcdserverpb.Member) bool {
			if m == leaving || m.IsLearner {
				return false
			}
			_, err := etcd.Status(ctx, m.Name)
			return err == nil
		})
		if j < 0 {
			return errors.New("no other member could lead")
		}
		if _, err := etcd.MoveLeader(ctx, list.Members[j].ID); err != nil {
			return err
		}
		fmt.Println("moved leadership to", list.Members[j].Name)
	}
	// Through the leader, since a member that removes itself may stop before it answers.
	if _, err := etcd.MemberRemove(etcdlb.WithLeader(ctx), leaving.ID); err != nil {
		return err
	}
	fmt.Println("removed", name)
	return nil
}
