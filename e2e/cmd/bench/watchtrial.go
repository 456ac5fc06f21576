package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
)

const (
	// phaseLimit is how long the watches have to open, and to deliver again.
	phaseLimit = 40 * time.Second
	// afterPhase is how long connections, renewals and verdicts still count once they have.
	afterPhase = 1500 * time.Millisecond
	// callerBatch is how many watches the proxy's caller opens at once. With more, its own client-go dials for each.
	callerBatch = 25
)

// watchPhase is what it took to open the watches, or to move them.
type watchPhase struct {
	connections             int64
	took, cpu, renewalDelay time.Duration
}

type watchResult struct {
	open, move                             watchPhase
	counts                                 watchCounts
	markedByClient, markedByXDS, failovers int
}

// watchTrial is one contender's turn at one size.
type watchTrial struct {
	cluster.T
	c         *cluster.Cluster
	x         *cluster.XDS
	namespace string
	size      int
	client    watchClientProcess
	// balancer is the process that has the balancer in it.
	balancer *cluster.Process
	// connections and verdicts are the balancer's, so far.
	connections func() int64
	verdicts    func() verdicts
	// controls renew a Lease directly on each server.
	controls map[*cluster.APIServer]*renewer
}

func newWatchTrial(t cluster.T, c *cluster.Cluster, contender string, size int) *watchTrial {
	w := &watchTrial{T: t, c: c, namespace: c.Namespace(t), size: size, controls: map[*cluster.APIServer]*renewer{}}
	for _, s := range c.Servers {
		cluster.Eventually(t, s.Name+" has dropped the last trial's watches", func() error {
			open := configMapWatches(t, s)
			return cluster.Expect(open < watchedObjects, "it has %d", open)
		})
	}
	w.x = c.XDS(t)
	ctx, cancel := context.WithTimeout(t.Context(), watchClientLife)
	t.Cleanup(cancel)
	order := watchOrder{Namespace: w.namespace, Version: w.createObjects(), Watches: size, ID: c.IDFor(0, true, c.Servers...)}
	w.favourLeases()
	for _, s := range c.Servers {
		w.controls[s] = startRenewer(ctx, t, kubernetes.NewForConfigOrDie(c.Config(s.Address)).CoordinationV1().Leases(w.namespace), s.Name)
	}
	if contender == reading {
		w.startBehindProxy(ctx, order)
	} else {
		w.startWithClientlb(order)
	}
	return w
}

func (w *watchTrial) startWithClientlb(order watchOrder) {
	order.Bootstrap, order.AtOnce = w.x.Bootstrap, w.size
	w.client = startWatchClient(w, w.c.Config(w.c.Servers[0].Address), order)
	w.balancer = w.client.Process
	w.connections = func() int64 { return w.client.ask(w, "/").Dials }
	w.verdicts = func() verdicts { return w.client.ask(w, "/").Verdicts }
}

func (w *watchTrial) startBehindProxy(ctx context.Context, order watchOrder) {
	aliases, metrics := w.c.Aliases(w), cluster.Address(cluster.IP(3))
	flags := []string{"--xds-server", w.x.Address, "--id", order.ID, "--metrics-bind-address", metrics}
	for address, alias := range aliases.Of {
		flags = append(flags, "--address-map", address+"="+alias)
	}
	p := w.c.ReadingProxy(w, flags...)
	var seen verdictLog
	scrape := func() error { return seen.scrape(ctx, "http://"+metrics+"/metrics", aliases) }
	p.Await(w, "knows the servers", scrape)
	order.AtOnce = callerBatch
	w.client, w.balancer = startWatchClient(w, p.Config(), order), p.Process
	go func() {
		// A scrape costs the proxy processor time, so they are few. The count of failovers shows what falls between two.
		for sleepUntil(ctx, time.Now().Add(250*time.Millisecond)) {
			_ = scrape() // The last one is checked.
		}
	}()
	w.connections = func() int64 { return aliases.Connections(w) }
	w.verdicts = func() verdicts {
		cluster.Must(w, scrape())
		return seen.read()
	}
}

// createObjects returns the version that the watches start from.
func (w *watchTrial) createObjects() (version string) {
	for n := range watchedObjects {
		object, err := w.c.Servers[0].Admin.CoreV1().ConfigMaps(w.namespace).Create(w.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: watchedName(n)}}, metav1.CreateOptions{})
		cluster.Must(w, err)
		version = object.ResourceVersion
	}
	return version
}

func (w *watchTrial) changeObjects(through *cluster.APIServer) {
	patch := fmt.Appendf(nil, `{"data":{%q:"yes"}}`, changedKey)
	for n := range watchedObjects {
		_, err := through.Admin.CoreV1().ConfigMaps(w.namespace).Patch(w.Context(), watchedName(n), types.MergePatchType, patch, metav1.PatchOptions{})
		cluster.Must(w, err)
	}
}

// favourLeases gives the namespace's Leases the priority of a kubelet's, so that no apiserver queues them behind the watches.
func (w *watchTrial) favourLeases() {
	schema, err := w.c.Servers[0].Admin.FlowcontrolV1().FlowSchemas().Create(w.Context(), &flowcontrolv1.FlowSchema{
		ObjectMeta: metav1.ObjectMeta{Name: w.namespace},
		Spec: flowcontrolv1.FlowSchemaSpec{
			PriorityLevelConfiguration: flowcontrolv1.PriorityLevelConfigurationReference{Name: "node-high"}, MatchingPrecedence: 400,
			Rules: []flowcontrolv1.PolicyRulesWithSubjects{{
				Subjects: []flowcontrolv1.Subject{{Kind: flowcontrolv1.SubjectKindUser, User: &flowcontrolv1.UserSubject{Name: "tester"}}},
				ResourceRules: []flowcontrolv1.ResourcePolicyRule{{
					Verbs: []string{"*"}, APIGroups: []string{"coordination.k8s.io"}, Resources: []string{"leases"}, Namespaces: []string{w.namespace},
				}},
			}},
		},
	}, metav1.CreateOptions{})
	cluster.Must(w, err)
	for _, s := range w.c.Servers {
		client, err := rest.HTTPClientFor(w.c.Config(s.Address))
		cluster.Must(w, err)
		client.Timeout = cluster.Patience
		cluster.Eventually(w, s.Name+" favours the Leases", func() error {
			resp, err := client.Get("https://" + s.Address + "/apis/coordination.k8s.io/v1/namespaces/" + w.namespace + "/leases")
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			return cluster.Expect(resp.Header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID) == string(schema.UID), "it answers with %v", resp.Header)
		})
	}
}

func (w *watchTrial) run() (r watchResult) {
	began := time.Now()
	var opening, moving span
	r.open, opening = w.phase(func() { w.client.ask(w, "/open") }, func(c watchCounts) (int, time.Time) { return c.Opened, c.LastOpened })

	victim := w.holder()
	others := slices.DeleteFunc(slices.Clone(w.c.Servers), func(s *cluster.APIServer) bool { return s == victim })
	// The client prefers the servers in their order, so the last gets none of its watches.
	calm := others[len(others)-1]
	w.client.ask(w, "/move")
	r.move, moving = w.phase(func() {
		victim.Hang()
		w.changeObjects(calm)
	}, func(c watchCounts) (int, time.Time) { return c.Delivered, c.LastDelivered })

	report, own := w.client.ask(w, "/done"), w.verdicts()
	delay := func(window span) time.Duration {
		return max(longestRenewal(report.Renewals, window)-longestRenewal(w.controls[calm].record(), window), 0)
	}
	r.open.renewalDelay, r.move.renewalDelay = delay(opening), delay(moving)
	r.counts, r.failovers = report.watchCounts, own.Failovers
	r.markedByClient = own.wronglyMarked(victim.Address, moving.Start)
	r.markedByXDS = xdsVerdicts(w, w.c, w.x, began).wronglyMarked(victim.Address, moving.Start)
	if r.markedByClient > 0 {
		for address, at := range own.Marked {
			w.Logf("    The client marked %s at %+.2f s from the hang of %s.", address, at.Sub(moving.Start).Seconds(), victim.Address)
		}
	}
	if own.Marked[victim.Address].IsZero() || r.move.connections == 0 {
		w.Errorf("the balancer was not seen to mark %s and to connect elsewhere, so the figures prove nothing: %+v", victim.Name, own)
	}
	return r
}

// phase starts just before a renewal is due, so that one meets the worst of it, and waits until progress has counted every watch.
func (w *watchTrial) phase(start func(), progress func(watchCounts) (int, time.Time)) (watchPhase, span) {
	const lead = 50 * time.Millisecond
	connections := w.connections()
	cluster.Sleep(w, time.Until(time.Now().Add(lead).Truncate(time.Second).Add(time.Second-lead)))
	cpu, from := w.balancer.CPU(w), time.Now()
	start()
	p := watchPhase{took: phaseLimit}
	for time.Since(from) < phaseLimit {
		count, last := progress(w.client.ask(w, "/").watchCounts)
		if count == w.size {
			p.took = last.Sub(from)
			break
		}
		cluster.Sleep(w, 100*time.Millisecond)
	}
	cluster.Sleep(w, afterPhase)
	p.cpu, p.connections = w.balancer.CPU(w)-cpu, w.connections()-connections
	return p, span{from, time.Now()}
}

// holder returns the server that has the most watches, by its own count. The trial fails unless that is nearly all.
func (w *watchTrial) holder() *cluster.APIServer {
	var open []int
	for _, s := range w.c.Servers {
		open = append(open, configMapWatches(w, s))
	}
	most := slices.Max(open)
	if most < w.size*95/100 {
		w.Errorf("the servers have %v of %d watches, so a hang moves too few", open, w.size)
	}
	return w.c.Servers[slices.Index(open, most)]
}
