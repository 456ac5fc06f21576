package e2e

import (
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

type status = apilbv1.GetStatusResponse

// server returns a server's entry in a status, or nil.
func server(s *status, which *cluster.APIServer) *apilbv1.ServerStatus {
	return fleet.Find(s.GetServers(), which.Advertised)
}

func kubectl(t *testing.T) string { return cluster.Program(t, programs.Kubectl) }
