package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

var (
	errExpired   = errors.New("the kubelet's certificate expired")
	errOtherUnit = errors.New("the kubelet cannot be moved to the proxy, since its unit does not use $KUBELET_KUBECONFIG_ARGS, as kubeadm's does: " +
		"with systemctl edit kubelet, put its --kubeconfig and --bootstrap-kubeconfig in that variable, and the variable in ExecStart")
)

// kubeletCredentials returns kubelet.conf. The error is fs.ErrNotExist until the kubelet has its first certificate.
func (p *pass) kubeletCredentials() (kubeconfig, error) {
	k, err := p.readKubeconfig(kubeletConf)
	if err != nil {
		return k, err
	}
	pair, err := p.certificateOf(k)
	if err != nil || time.Now().Before(pair.Leaf.NotAfter) {
		return k, err
	}
	if rotated, err := p.readCerts(kubeletCert); err == nil && time.Now().Before(rotated[0].NotAfter) {
		return k, fmt.Errorf("%s holds a certificate that has expired, though the kubelet has a newer one: set its client-certificate and client-key to %s", kubeletConf, kubeletCert)
	}
	return k, fmt.Errorf("%w on %s: %s", errExpired, pair.Leaf.NotAfter.Format(time.DateOnly), p.remedy("run kubeadm reset, and join again with a new token"))
}

// remedy is the advice for a node whose credentials the cluster no longer takes. A reset would cost a control-plane node its etcd and the CA's key.
func (p *pass) remedy(forWorker string) string {
	if p.record.Local == "" {
		return forWorker
	}
	name := "NAME"
	if k, err := p.readKubeconfig(kubeletConf); err == nil {
		if _, own, err := p.asKubelet(k); err == nil {
			name = own
		}
	}
	// The kubelet prefers any certificate in its own folder that has not expired, whoever signed it.
	host, port := address.Split(p.record.Local)
	return fmt.Sprintf("with the cluster's present CAs in /etc/kubernetes/pki, run kubeadm certs renew all, "+
		"move kubelet.conf and /var/lib/kubelet/pki/kubelet-client* away, "+
		"run kubeadm init phase kubeconfig kubelet --node-name %s --apiserver-advertise-address %s --apiserver-bind-port %d, reboot, "+
		"and once kubelet-client-current.pem is back run kubeadm init phase kubelet-finalize all", name, host, port)
}

// throughProxy returns a kubeconfig with the same credentials, whose requests the proxy reads.
// It has nothing that kubeadm upgrade or a rotation of the CA would change.
func (p *pass) throughProxy(k kubeconfig) (kubeconfig, error) {
	ca, err := servingca.ReadFirstCA(p.path(servingDir))
	if err != nil {
		return k, fmt.Errorf("the proxy has not started: %w", err)
	}
	return kubeconfig{movedConf, &clientcmdapi.Cluster{Server: "https://" + Endpoint, TLSServerName: servingca.Name, CertificateAuthorityData: ca}, k.user}, nil
}

// moveKubelet restarts the kubelet with a kubeconfig for the reading proxy, and goes back unless it then renews its lease.
func (p *pass) moveKubelet(ctx context.Context) error {
	own, err := p.kubeletCredentials()
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errExpired) {
		// At its next start it must be as kubeadm set it up, to get a certificate.
		p.record.Kubelet = move{Begun: p.record.Kubelet.Begun}
		return errors.Join(unlessMissing(err), p.remove(movedEnv))
	} else if err != nil || len(p.seeds()) == 0 {
		return err
	}
	moved, err := p.throughProxy(own)
	text := writeKubeconfig(moved.cluster, moved.user)
	state, want := &p.record.Kubelet, digest(string(text))
	switch {
	case state.Worked == want && p.exists(movedEnv) && p.exists(movedConf):
		if p.installing && !p.DryRun {
			_, err = p.awaitProxy(ctx, own)
		}
		return err
	case state.Failed == want && !p.installing:
		return errors.Join(p.moveBack(ctx), state.failure())
	case p.kubeletKubeconfig(ctx) != "" && !p.unitTakesVariable(ctx):
		return errors.Join(errOtherUnit, p.moveBack(ctx))
	case p.DryRun:
		state.Worked = want
		p.announce("restart the kubelet with %s, and go back unless it renews its lease", movedConf)
		return nil
	case p.kubeletKubeconfig(ctx) == "":
		// It may be what we wrote that keeps it from running.
		return p.moveBack(ctx)
	}
	if moved, err = p.awaitProxy(ctx, own); apierrors.IsNotFound(err) {
		// It is still registering.
		return p.moveBack(ctx)
	} else if err != nil {
		return errors.Join(fmt.Errorf("the kubelet stays on %s: %w", kubeletConf, err), p.moveBack(ctx))
	}
	text = writeKubeconfig(moved.cluster, moved.user)
	if err = p.tryMove(ctx, moved, text); err == nil {
		*state = move{Begun: true, Worked: digest(string(text))}
		return p.save()
	}
	if ctx.Err() == nil {
		state.Failed, state.Cause = digest(string(text)), err.Error()
		err = state.failure()
	}
	return errors.Join(err, p.moveBack(context.WithoutCancel(ctx)))
}

func (m move) failure() error {
	return fmt.Errorf("the kubelet went back to %s, since %s; see journalctl -u kubelet -u apilb-proxy, and run apilb node install to try again", kubeletConf, m.Cause)
}

// awaitProxy returns the kubeconfig for the proxy, once that works.
func (p *pass) awaitProxy(ctx context.Context, own kubeconfig) (moved kubeconfig, err error) {
	err = p.whileProxyStarts(ctx, func() (err error) {
		if moved, err = p.throughProxy(own); err == nil {
			_, err = p.leaseRenewed(ctx, moved)
		}
		return err
	})
	if err != nil {
		err = fmt.Errorf("its lease cannot be read through the proxy (%w); see apilb node status", err)
	}
	return moved, err
}

func (p *pass) tryMove(ctx context.Context, moved kubeconfig, text []byte) error {
	p.record.Kubelet = move{Begun: true}
	if err := p.save(); err != nil {
		return err
	}
	if err := p.write(movedConf, text, 0o600); err != nil {
		return err
	}
	if err := p.write(movedEnv, []byte("KUBELET_KUBECONFIG_ARGS=--kubeconfig="+movedConf+"\n"), 0o644); err != nil {
		return err
	}
	if err := p.systemctl(ctx, "try-restart", kubeletUnit); err != nil {
		return err
	}
	// The time in the lease is from this machine's clock too.
	restarted := time.Now()
	var problem error
	_ = wait.PollUntilContextTimeout(ctx, time.Second, p.Patience, true, func(context.Context) (bool, error) {
		renewed, err := p.leaseRenewed(ctx, moved)
		if err != nil || !renewed.After(restarted) {
			problem = errors.Join(fmt.Errorf("it did not renew its lease through the proxy within %s", p.Patience), err)
			return false, nil
		}
		uses := p.kubeletKubeconfig(ctx)
		problem = nil
		if uses != movedConf {
			problem = errors.New("its unit does not take --kubeconfig from $KUBELET_KUBECONFIG_ARGS alone, as kubeadm's does")
		}
		return uses != "", nil
	})
	return problem
}

// moveBack returns the kubelet to kubeadm's kubeconfig.
func (p *pass) moveBack(ctx context.Context) error {
	if !p.record.Kubelet.Begun {
		return nil
	}
	p.record.Kubelet.Worked = ""
	// The kubelet goes back even if the disk is too full for the record.
	saved := p.save()
	// Then each pass comes here again, and must leave alone a kubelet that is back.
	if p.exists(movedEnv) || p.kubeletKubeconfig(ctx) == movedConf {
		if err := p.remove(movedEnv); err != nil {
			return err
		}
		if err := p.systemctl(ctx, "try-restart", kubeletUnit); err != nil {
			return err
		}
	}
	p.record.Kubelet.Begun = false
	return errors.Join(saved, p.remove(movedConf), p.save())
}

// leaseRenewed asks, with a kubelet's kubeconfig, when that kubelet last renewed its lease.
func (p *pass) leaseRenewed(ctx context.Context, k kubeconfig) (time.Time, error) {
	client, name, err := p.asKubelet(k)
	if err != nil {
		return time.Time{}, err
	}
	lease, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(ctx, name, metav1.GetOptions{})
	if err != nil || lease.Spec.RenewTime == nil {
		return time.Time{}, err
	}
	return lease.Spec.RenewTime.Time, nil
}

// asKubelet returns a client for a kubelet's kubeconfig, and the name of its Node.
func (p *pass) asKubelet(k kubeconfig) (*kubernetes.Clientset, string, error) {
	pair, err := p.certificateOf(k)
	if err != nil {
		return nil, "", err
	}
	client, err := p.client(k)
	return client, strings.TrimPrefix(pair.Leaf.Subject.CommonName, "system:node:"), err
}

// unitTakesVariable reports whether movedEnv can have an effect. A unit that sets the variable may hand it to a script.
func (p *pass) unitTakesVariable(ctx context.Context) bool {
	unit, err := p.Systemctl(ctx, "show", "--property=ExecStart,Environment", kubeletUnit)
	return err != nil || strings.Contains(unit, "KUBELET_KUBECONFIG_ARGS")
}

// kubeletKubeconfig returns the path that the running kubelet was given, or "" if none runs.
func (p *pass) kubeletKubeconfig(ctx context.Context) (name string) {
	pid, _ := p.Systemctl(ctx, "show", "--property=MainPID", "--value", kubeletUnit)
	line, _ := p.read("/proc/" + strings.TrimSpace(pid) + "/cmdline")
	args := strings.Split(string(line), "\x00")
	for i, arg := range args {
		if value, is := strings.CutPrefix(arg, "--kubeconfig="); is {
			name = value
		} else if i > 0 && args[i-1] == "--kubeconfig" {
			name = arg
		}
	}
	return name
}
