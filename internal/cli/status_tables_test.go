package cli

import (
	"testing"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

func TestWhySaysEachThingOnce(t *testing.T) {
	for want, s := range map[string]*apilbv1.ServerStatus{
		"": {},
		"rejects us, accepted by 2 of 3": {
			Reason: "rejects us", Problems: []*apilbv1.Problem{{Detail: "rejects us"}}, Differences: []*apilbv1.Difference{{Detail: "rejects us, accepted by 2 of 3"}},
		},
		"slow; is full (on every working server)": {Reason: "slow", Problems: []*apilbv1.Problem{{Detail: "is full", Shared: true}}},
		"drained by ann: new disk":                {DrainOwner: "ann", DrainReason: "new disk"},
		"drained by ann":                          {DrainOwner: "ann"},
		"drained: new disk":                       {DrainReason: "new disk"},
	} {
		if got := why(s); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
