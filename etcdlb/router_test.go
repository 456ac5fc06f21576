package etcdlb

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAControlPlaneSparesMostReadsOfTheMemberList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		same, grown := []string{"a:2379"}, []string{"a:2379", "b:2379"}
		for name, test := range map[string]struct {
			connected bool
			endpoints []string
			age       time.Duration
			want      bool
		}{
			"no control plane": {false, same, time.Second, true},
			"nothing new":      {true, same, 29 * time.Second, false},
			"a new member":     {true, grown, time.Second, true},
			"an old list":      {true, same, 30 * time.Second, true},
		} {
			if got := (listing{time.Now().Add(-test.age), same}).due(test.connected, test.endpoints); got != test.want {
				t.Errorf("%s: got %v", name, got)
			}
		}
	})
}
