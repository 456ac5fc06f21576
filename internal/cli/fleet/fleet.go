// Package fleet asks every xds-server replica for its status. Each knows only
// its own clients, so only their sum says how loaded a server is.
package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/apilb/apilb/internal/reach"
	"github.com/apilb/apilb/internal/server/history"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	timeout = 3 * time.Second
	// patience is the least that a replica is waited for once another has answered. It may be on a machine that hangs.
	patience = time.Second
)

// View is what the replicas say.
type View struct {
	// Status has one replica's view of health, and the load, clients, problems, differences and history of all.
	Status *apilbv1.GetStatusResponse
	// Replicas are the answers as they came.
	Replicas []*apilbv1.GetStatusResponse
	// Unreached says why each of the other replicas is missing.
	Unreached []error

	// took is the time of the first answer.
	took time.Duration
	// refusal is from a replica that answered, but only to say that the caller may not ask.
	refusal error
}

// Ask asks the replicas in the bootstrap, and those they advertise. It fails only if none answers.
func Ask(ctx context.Context, config bootstrap.Config, maxClients uint32) (View, error) {
	return askAll(ctx, config, &apilbv1.GetStatusRequest{MaxClients: maxClients})
}

// History is Ask for the changes, in place of the clients.
func History(ctx context.Context, config bootstrap.Config) (View, error) {
	return askAll(ctx, config, &apilbv1.GetStatusRequest{MaxChanges: history.Limit})
}

func askAll(ctx context.Context, config bootstrap.Config, req *apilbv1.GetStatusRequest) (View, error) {
	var v View
	v.ask(ctx, config.Servers, req)
	if len(v.Replicas) == 0 && v.refusal != nil {
		return v, v.refusal
	}
	if len(v.Replicas) == 0 {
		return v, fmt.Errorf("no xds-server answered; name one with --xds-server, and if it uses TLS give --xds-ca-file or --xds-bootstrap: %w", errors.Join(v.Unreached...))
	}
	var others []bootstrap.Server
	for _, hostPort := range v.Replicas[0].GetReplicas() {
		asked := slices.ContainsFunc(config.Servers, func(s bootstrap.Server) bool { return s.Address == hostPort }) ||
			slices.ContainsFunc(v.Replicas, func(r *apilbv1.GetStatusResponse) bool { return r.GetAdvertisedAddress() == hostPort })
		if sibling, allowed := config.Servers[0].Sibling(hostPort); allowed && !asked {
			others = append(others, sibling)
		}
	}
	v.ask(ctx, others, req)
	v.merge()
	return v, nil
}

func (v *View) ask(ctx context.Context, servers []bootstrap.Server, req *apilbv1.GetStatusRequest) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	began, deadline := time.Now(), time.AfterFunc(timeout, cancel)
	defer deadline.Stop()
	hurry := sync.OnceFunc(func() {
		v.took = cmp.Or(v.took, time.Since(began))
		deadline.Reset(min(max(patience, 3*v.took), timeout) - time.Since(began))
	})
	if len(v.Replicas) > 0 {
		hurry()
	}
	answers, errs := make([]*apilbv1.GetStatusResponse, len(servers)), make([]error, len(servers))
	var asking sync.WaitGroup
	for i, s := range servers {
		asking.Go(func() {
			answers[i], errs[i] = reach.Status(ctx, s, req)
			if errs[i] == nil {
				hurry()
			} else if status.Code(errs[i]) == codes.Canceled {
				errs[i] = errors.New("it did not answer in time")
			}
		})
	}
	asking.Wait()
	for i, answer := range answers {
		if errs[i] != nil {
			v.Unreached = append(v.Unreached, fmt.Errorf("xds-server %s: %s", servers[i].Address, status.Convert(errs[i]).Message()))
			if status.Code(errs[i]) == codes.PermissionDenied {
				v.refusal = v.Unreached[len(v.Unreached)-1]
			}
			continue
		}
		// One replica may answer at two addresses.
		same := func(r *apilbv1.GetStatusResponse) bool { return r.GetInstance() == answer.GetInstance() }
		if !slices.ContainsFunc(v.Replicas, same) {
			v.Replicas = append(v.Replicas, answer)
		}
	}
}

func (v *View) merge() {
	// A replica that has just started knows nothing of the servers.
	first := max(slices.IndexFunc(v.Replicas, func(r *apilbv1.GetStatusResponse) bool { return len(r.GetServers()) > 0 }), 0)
	v.Status = proto.CloneOf(v.Replicas[first])
	for i, r := range v.Replicas {
		if i == first {
			continue
		}
		v.Status.History = history.Merge(v.Status.GetHistory(), r.GetHistory())
		for _, s := range r.GetLostServers() {
			if Find(v.Status.GetServers(), s.GetName()) == nil && Find(v.Status.GetLostServers(), s.GetName()) == nil {
				v.Status.LostServers = append(v.Status.LostServers, s)
			}
		}
		if r.GetRestricted() {
			// Replicas may differ in their release, and in whom they allowed before an outage.
			v.Status.Restricted = true
			for _, why := range r.GetWarnings() {
				if !slices.Contains(v.Status.GetWarnings(), why) {
					v.Status.Warnings = append(v.Status.Warnings, why)
				}
			}
		}
		v.Status.Clients = append(v.Status.Clients, r.GetClients()...)
		v.Status.ClientCount += r.GetClientCount()
		v.Status.StaleClientCount += r.GetStaleClientCount()
		addServers(v.Status.GetServers(), r.GetServers())
		addServers(v.Status.GetEtcdMembers(), r.GetEtcdMembers())
	}
}

func addServers(sums, more []*apilbv1.ServerStatus) {
	for _, sum := range sums {
		if s := Find(more, sum.GetName()); s != nil {
			sum.RequestRate += s.GetRequestRate()
			sum.RequestsInFlight += s.GetRequestsInFlight()
			sum.OpenStreams += s.GetOpenStreams()
			// Each replica hears only its own clients' reports.
			for _, p := range s.GetProblems() {
				if !slices.ContainsFunc(sum.GetProblems(), func(known *apilbv1.Problem) bool { return known.GetDetail() == p.GetDetail() }) {
					sum.Problems = append(sum.Problems, p)
				}
			}
			// Each replica has its own token, and a server may reject only some.
			for _, d := range s.GetDifferences() {
				if !slices.ContainsFunc(sum.GetDifferences(), func(known *apilbv1.Difference) bool { return known.GetKind() == d.GetKind() }) {
					sum.Differences = append(sum.Differences, d)
				}
			}
		}
	}
}

// Find returns the server with a name, or nil.
func Find(servers []*apilbv1.ServerStatus, name string) *apilbv1.ServerStatus {
	for _, s := range servers {
		if s.GetName() == name {
			return s
		}
	}
	return nil
}
