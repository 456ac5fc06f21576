package e2e

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

func TestLeasesAreRenewedThroughEachFault(t *testing.T) {
	c := shared(t)
	run, balancers := traffic.Start(t, c), inEveryMode(t, c, nil)
	n := 0
	for name, lb := range balancers {
		config := lb.Config()
		config.ContentType, n = contentTypes[n%3], n+1
		run.Add(name, config, traffic.Mix{UpdateEvery: 100 * time.Millisecond, NoInformer: true})
	}
	renewals := func(name string) int { return run.Peek().Judge(name).Kinds[traffic.Renewal].Count }
	await := func(more int) {
		for name := range balancers {
			want := renewals(name) + more
			cluster.Eventually(t, name+" renews", func() error { return cluster.Expect(renewals(name) >= want, "it has not") })
		}
	}
	faults := []cluster.Fault{cluster.Hang, cluster.Hang, cluster.Hang, cluster.BlackHole, cluster.LoseEtcd, cluster.Kill}
	for i, fault := range faults {
		heal := fault.Inject(t, c.Servers[i%3])
		await(3)
		heal()
		await(rounds / len(faults) / len(balancers))
	}
	h := run.Finish()
	for name := range balancers {
		// A status update is in doubt if its server failed just after applying it.
		h.Keeps(t, name)
		s := h.Judge(name)
		if renewed, status := s.Kinds[traffic.Renewal], s.Kinds[traffic.StatusUpdate]; renewed.Failed > 0 || renewed.Count < rounds || status.Failed > status.Unknown {
			t.Errorf("%s: %+v", name, s)
		}
	}
}

// Each write's server falls silent: before it has asked for the body, after it has taken that, and after it has applied it.
func TestWhichWritesAreFinishedElsewhere(t *testing.T) {
	c := shared(t)
	ctx, namespace, resource := t.Context(), c.Namespace(t), define(t, c, nil)
	type write func(config *rest.Config, name string) (send func() error)
	withConfigMap := func(do func(coreclient.ConfigMapInterface, *corev1.ConfigMap) error) write {
		return func(config *rest.Config, name string) func() error {
			configMaps := clientFor(config).CoreV1().ConfigMaps(namespace)
			cm := must(configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(t)
			cm.Data = map[string]string{"count": "1"}
			return func() error { return do(configMaps, cm) }
		}
	}
	update := func(edit func(*corev1.ConfigMap)) write {
		return withConfigMap(func(configMaps coreclient.ConfigMapInterface, cm *corev1.ConfigMap) error {
			edit(cm)
			_, err := configMaps.Update(ctx, cm, metav1.UpdateOptions{})
			return err
		})
	}
	patch := func(kind types.PatchType) write {
		return withConfigMap(func(configMaps coreclient.ConfigMapInterface, cm *corev1.ConfigMap) error {
			body := fmt.Appendf(nil, `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":%q,"resourceVersion":%q},"data":{"count":"1"}}`, cm.Name, cm.ResourceVersion)
			_, err := configMaps.Patch(ctx, cm.Name, kind, body, metav1.PatchOptions{FieldManager: "test"})
			return err
		})
	}
	remove := func(precondition bool) write {
		return withConfigMap(func(configMaps coreclient.ConfigMapInterface, cm *corev1.ConfigMap) error {
			var options metav1.DeleteOptions
			if precondition {
				options.Preconditions = metav1.NewUIDPreconditions(string(cm.UID))
			}
			return configMaps.Delete(ctx, cm.Name, options)
		})
	}
	const done, unknown = "done", "unknown"
	tests := []struct {
		name           string
		write          write
		taken, applied string
	}{
		{"update", update(func(*corev1.ConfigMap) {}), done, unknown},
		{"update-of-any-version", update(func(cm *corev1.ConfigMap) { cm.ResourceVersion = "" }), unknown, unknown},
		{"update-with-no-uid", update(func(cm *corev1.ConfigMap) { cm.UID = "" }), unknown, unknown},
		{"patch", patch(types.MergePatchType), done, unknown},
		{"apply", patch(types.ApplyPatchType), unknown, unknown},
		{"delete", remove(true), done, unknown},
		{"delete-of-any-object", remove(false), unknown, unknown},
		{"renewal", func(config *rest.Config, name string) func() error {
			leases := clientFor(config).CoordinationV1().Leases(namespace)
			lease := must(leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(t)
			lease.Spec.HolderIdentity, lease.Spec.RenewTime = &name, new(metav1.NowMicro())
			return func() error { _, err := leases.Update(ctx, lease, metav1.UpdateOptions{}); return err }
		}, done, done},
		{"custom-status", func(config *rest.Config, name string) func() error {
			things := dynamic.NewForConfigOrDie(config).Resource(resource)
			object := must(things.Create(ctx, thing(resource, name), metav1.CreateOptions{}))(t)
			object.Object["status"] = map[string]any{"ready": true}
			return func() error { _, err := things.UpdateStatus(ctx, object, metav1.UpdateOptions{}); return err }
		}, done, unknown},
	}

	g := newGate(t, c, namespace)
	for _, stage := range []string{"withheld", "taken", "applied"} {
		link := cluster.NewLink(t, cluster.Address(cluster.IP(6)), c.Servers[0].Address)
		var sends []func() error
		for i, test := range tests {
			config := c.Config(c.Servers[0].Address)
			dial := config.Dial
			config.ContentType, config.Dial = contentTypes[i%3], func(ctx context.Context, network, address string) (net.Conn, error) {
				if address == c.Servers[0].Address {
					address = link.Address
				}
				return dial(ctx, network, address)
			}
			sends = append(sends, test.write(cluster.Balance(t, config, optionsOn(c, nil, c.Servers[0])).Config(), fmt.Sprint(test.name, "-", stage)))
		}
		var sending sync.WaitGroup
		send := func() {
			for i, test := range tests {
				sending.Go(func() {
					err, want := sends[i](), map[string]string{"withheld": done, "taken": test.taken, "applied": test.applied}[stage]
					if want == done && err != nil || want == unknown && !clientlb.IsOutcomeUnknown(err) {
						t.Errorf("%s, %s: got %v, want %s", test.name, stage, err, want)
					}
				})
			}
		}
		switch stage {
		case "withheld":
			link.Cut()
			send()
		case "taken":
			// The gate stays shut.
			_, resumeOthers := g.catch(len(tests), send)
			link.Cut()
			resumeOthers()
		case "applied":
			open, resumeOthers := g.catch(len(tests), send)
			// A delay holds only the answers.
			link.Delay(20 * time.Second)
			open()
			g.awaitApplied()
			resumeOthers()
		}
		sending.Wait()
	}
}

// The argument for a second copy rests on these.
func TestWhatAnAPIServerDoesWithASecondCopy(t *testing.T) {
	c := shared(t)
	ctx := t.Context()
	leases := c.Servers[0].Admin.CoordinationV1().Leases(c.Namespace(t))
	lease := must(leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "l"}}, metav1.CreateOptions{}))(t)
	lease.Spec.HolderIdentity = new("me")
	must(leases.Update(ctx, lease, metav1.UpdateOptions{}))(t)
	if _, err := leases.Update(ctx, lease, metav1.UpdateOptions{}); !apierrors.IsConflict(err) {
		t.Errorf("a second update: %v", err)
	}
	cluster.Must(t, leases.Delete(ctx, "l", metav1.DeleteOptions{}))
	if _, err := leases.Update(ctx, lease, metav1.UpdateOptions{}); !apierrors.IsConflict(err) {
		t.Errorf("an update with the UID of a deleted object: %v", err)
	}
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q}}`, lease.ResourceVersion)
	if _, err := leases.Patch(ctx, "l", types.MergePatchType, patch, metav1.PatchOptions{}); !apierrors.IsNotFound(err) {
		t.Errorf("a patch of a deleted object: %v", err)
	}
	lease.UID = ""
	if _, err := leases.Update(ctx, lease, metav1.UpdateOptions{}); err != nil {
		t.Errorf("an update with no UID no longer creates, and could be finished elsewhere too: %v", err)
	}
}
