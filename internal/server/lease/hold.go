package lease

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/internal/server/discovery"
)

// Holder announces one member.
type Holder struct {
	Client    kubernetes.Interface
	Namespace string
	Role      Role
	Member    discovery.Member
	// Ready says why the member must not be announced just now, or nil.
	Ready func(context.Context) error
}

// Run renews the Lease while the member is ready, and withdraws it when ctx
// ends. An unready member's Lease is left to expire: the cause may be etcd, and
// then nobody should be removed.
func (h Holder) Run(ctx context.Context) error {
	log := klog.FromContext(ctx).WithValues("lease", h.Namespace+"/"+h.name(), "address", h.Member.Address)
	logError := ratelog.New(ctx, "Not renewing the Lease")
	var held *coordinationv1.Lease
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, renewEvery)
		defer cancel()
		err := h.Ready(ctx)
		was := held
		if err == nil {
			held, err = h.renew(ctx, was)
		}
		if err != nil {
			held = nil
			logError(err)
		} else if was == nil {
			log.Info("Announced")
		}
	}, renewEvery)

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	if err := h.Client.CoordinationV1().Leases(h.Namespace).Delete(ctx, h.name(), metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	log.Info("Withdrawn")
	return nil
}

func (h Holder) name() string { return Name(h.Role, h.Member.Address) }

func (h Holder) renew(ctx context.Context, l *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	leases := h.Client.CoordinationV1().Leases(h.Namespace)
	var err error
	if l == nil {
		l, err = leases.Get(ctx, h.name(), metav1.GetOptions{})
	}
	missing := apierrors.IsNotFound(err)
	if missing {
		l = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: h.name()}}
	} else if err != nil {
		return nil, err
	}
	metav1.SetMetaDataLabel(&l.ObjectMeta, roleLabel, string(h.Role))
	metav1.SetMetaDataAnnotation(&l.ObjectMeta, memberAnnotation, Annotation(h.Member))
	l.Spec = coordinationv1.LeaseSpec{
		HolderIdentity:       &h.Member.Address,
		LeaseDurationSeconds: new(int32(Duration / time.Second)),
		RenewTime:            new(metav1.NowMicro()),
	}
	if !missing {
		return leases.Update(ctx, l, metav1.UpdateOptions{})
	}
	var created *coordinationv1.Lease
	err = kube.CreateIn(ctx, h.Client, h.Namespace, func() (err error) {
		created, err = leases.Create(ctx, l, metav1.CreateOptions{})
		return err
	})
	return created, err
}
