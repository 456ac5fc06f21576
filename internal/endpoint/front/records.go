package front

import (
	"context"
	"encoding/json"
	"net"
	"slices"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

// clusterInfoPath is where kubeadm publishes the control-plane endpoint, for anyone to read. Kubelets
// bring their client certificates to that endpoint, so it passes TLS through.
const clusterInfoPath = "/api/v1/namespaces/kube-public/configmaps/cluster-info"

// isListed reports whether the server is one of the members, or one that an xds-server has lost.
func (s Server) isListed(ctx context.Context, addresses []string) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	tests := []func(context.Context) bool{func(ctx context.Context) bool { return s.isAmong(ctx, addresses) }}
	for _, xds := range s.XDS.Servers {
		tests = append(tests, func(ctx context.Context) bool { return s.isAmong(ctx, s.lost(ctx, xds)) })
	}
	return anyOf(ctx, tests...)
}

// isAmong reports whether the server, or an address that its name stands for, is in the list.
func (s Server) isAmong(ctx context.Context, addresses []string) bool {
	if slices.Contains(addresses, s.Origin.HostPort) {
		return true
	}
	host, port, _ := net.SplitHostPort(s.Origin.HostPort)
	ips, _ := net.DefaultResolver.LookupHost(ctx, host)
	return slices.ContainsFunc(ips, func(ip string) bool { return slices.Contains(addresses, net.JoinHostPort(ip, port)) })
}

// isControlPlaneEndpoint reports whether any of the members gives the server as kubeadm's endpoint.
func (s Server) isControlPlaneEndpoint(ctx context.Context, addresses []string) bool {
	var tests []func(context.Context) bool
	for _, hostPort := range addresses {
		tests = append(tests, func(ctx context.Context) bool { return s.isInClusterInfo(ctx, hostPort) })
	}
	return anyOf(ctx, tests...)
}

func (s Server) isInClusterInfo(ctx context.Context, hostPort string) bool {
	var info struct{ Data struct{ Kubeconfig string } }
	body, _, err := s.get(ctx, hostPort, trust.SharedName, clusterInfoPath)
	if err != nil || json.Unmarshal(body, &info) != nil {
		return false
	}
	published, err := clientcmd.Load([]byte(info.Data.Kubeconfig))
	if err != nil {
		return false
	}
	for _, cluster := range published.Clusters {
		if server, err := address.ParseServer(cluster.Server); err == nil && server == s.Origin.Server {
			return true
		}
	}
	return false
}

// lost returns the addresses of the apiservers that an xds-server expects, and no longer advertises.
func (s Server) lost(ctx context.Context, xds bootstrap.Server) (addresses []string) {
	conn, err := xds.Dial()
	if err != nil {
		return nil
	}
	defer conn.Close()
	status, _ := apilbv1grpc.NewStatusServiceClient(conn).GetStatus(ctx, &apilbv1.GetStatusRequest{MaxClients: 1, MaxChanges: 1})
	for _, server := range status.GetLostServers() {
		addresses = append(addresses, s.AddressMap.Apply(server.GetAddress()))
	}
	return addresses
}
