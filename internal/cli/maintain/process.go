package maintain

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/apilb/apilb/internal/cli/fleet"
)

// process identifies the one that a server was before its restart. Each time
// is compared only with another from the same clock, and only for equality.
type process struct {
	// started is empty if no replica knew.
	started sets.Set[int64]
	// since is when its health last changed, by the replica's instance.
	since map[string]*timestamppb.Timestamp
}

// evidence is how sure it is that a server is a new process.
type evidence uint8

const (
	oldProcess evidence = iota
	// healthChanged is all that can be known without both start times. The facts may yet be the old process's.
	// A server that was down has no start time to compare, and nor has one whose /metrics/slis xds-server may not read.
	healthChanged
	// newStartTime vouches for the facts that come with it.
	newStartTime
)

func processOf(view fleet.View, name string) process {
	p := process{sets.New[int64](), map[string]*timestamppb.Timestamp{}}
	for _, replica := range view.Replicas {
		s := fleet.Find(replica.GetServers(), name)
		if s.GetStarted() != nil {
			p.started.Insert(s.GetStarted().GetSeconds())
		}
		p.since[replica.GetInstance()] = s.GetSince()
	}
	return p
}

// replaced returns the weakest evidence that any replica has.
func (p process) replaced(view fleet.View, name string) evidence {
	weakest := newStartTime
	for _, replica := range view.Replicas {
		switch s := fleet.Find(replica.GetServers(), name); {
		case s.GetStarted() != nil && p.started.Has(s.GetStarted().GetSeconds()):
			return oldProcess
		case s.GetStarted() != nil && len(p.started) > 0:
		case s.GetSince() == nil || proto.Equal(s.GetSince(), p.since[replica.GetInstance()]):
			return oldProcess
		default:
			weakest = healthChanged
		}
	}
	return weakest
}
