package controlplane

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

// Restrict returns a status service that shows the clients, the history and the policy's texts only
// to a caller for whom authorize returns nil. Its error is shown to the caller.
func Restrict(whole apilbv1grpc.StatusServiceServer, authorize func(context.Context) error) apilbv1grpc.StatusServiceServer {
	return restricted{whole, authorize}
}

type restricted struct {
	apilbv1grpc.StatusServiceServer
	authorize func(context.Context) error
}

func (r restricted) GetStatus(ctx context.Context, req *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	var warnings []string
	// A command that only looks for the servers costs no review, and so waits for none in an outage.
	if req.GetMaxClients() > 0 || req.GetMaxChanges() > 0 {
		err := r.authorize(ctx)
		switch {
		case err == nil:
			return r.StatusServiceServer.GetStatus(ctx, req)
		case req.GetMaxChanges() > 0:
			// An empty history would say that nothing has happened.
			return nil, status.Error(codes.PermissionDenied, "the history is not shown: "+err.Error())
		}
		warnings = []string{"the clients are not listed: " + err.Error()}
	}
	whole, err := r.StatusServiceServer.GetStatus(ctx, &apilbv1.GetStatusRequest{})
	if err != nil {
		return nil, err
	}
	// The fields are named one by one, so that a new one is withheld until someone decides otherwise.
	// The counts stay, as the servers' load does: a zero would tell apilb drain --wait that a server is empty.
	resp := &apilbv1.GetStatusResponse{
		Restricted: true, Warnings: warnings,
		Version: whole.GetVersion(), Affinity: whole.GetAffinity(),
		Servers: restrictServers(whole.GetServers()), LostServers: restrictServers(whole.GetLostServers()), EtcdMembers: restrictServers(whole.GetEtcdMembers()),
		ClientCount: whole.GetClientCount(), StaleClientCount: whole.GetStaleClientCount(),
		Replicas: whole.GetReplicas(), AdvertisedAddress: whole.GetAdvertisedAddress(), Instance: whole.GetInstance(), ProbeExempt: whole.ProbeExempt,
	}
	if whole.GetPolicyError() != "" {
		// The error may quote the ConfigMap.
		resp.PolicyError = "the policy ConfigMap cannot be read, or is not valid; see xds-server's log"
	}
	return resp, nil
}

// restrictServers keeps what says whether a server is fit to use, which apilb check and apilb roll go by.
func restrictServers(servers []*apilbv1.ServerStatus) (all []*apilbv1.ServerStatus) {
	for _, s := range servers {
		all = append(all, &apilbv1.ServerStatus{
			Name: s.GetName(), Address: s.GetAddress(), Node: s.GetNode(), Zone: s.GetZone(), Leader: s.GetLeader(),
			Health: s.GetHealth(), Reason: s.GetReason(), Since: s.GetSince(), Lost: s.GetLost(), Latency: s.GetLatency(),
			Problems: s.GetProblems(), Differences: s.GetDifferences(),
			Draining: s.GetDraining(), OperatorWeight: s.GetOperatorWeight(), Weight: s.GetWeight(),
			RequestRate: s.GetRequestRate(), RequestsInFlight: s.GetRequestsInFlight(), OpenStreams: s.GetOpenStreams(),
			Version: s.GetVersion(), Started: s.GetStarted(), CertificateExpiry: s.GetCertificateExpiry(),
			ServiceAccountKeys: s.GetServiceAccountKeys(), ApiVersions: s.GetApiVersions(),
		})
	}
	return all
}
