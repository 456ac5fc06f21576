package pool

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAWaitStartsAgainOnlyIfThisProcessWasLateAndNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var excuses Excuses
		if again := excuses.Again(time.Now().Add(-lateTimer / 2)); again != 0 {
			t.Errorf("a prompt timer earned %v", again)
		}
		var total time.Duration
		for range 100 {
			total += excuses.Again(time.Now().Add(-time.Minute))
		}
		if total == 0 || total > time.Second {
			t.Errorf("a process that is always late waits %v longer", total)
		}
	})
}
