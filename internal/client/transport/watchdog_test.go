package transport

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestAnAlarmThatThisProcessSleptThroughIsPutOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w watchdog
		var prompt, late, answered atomic.Int32
		missed := time.Now().Add(-time.Second)
		w.set(time.Now(), func() { prompt.Add(1) })
		w.set(missed, func() { late.Add(1) })
		waiting := w.set(missed, func() { answered.Add(1) })
		expect := func(want [3]int32) {
			t.Helper()
			if got := [3]int32{prompt.Load(), late.Load(), answered.Load()}; got != want {
				t.Errorf("calls for the prompt, the late and the answered: got %v, want %v", got, want)
			}
		}
		time.Sleep(10 * time.Millisecond)
		expect([3]int32{1, 0, 0})
		w.stop(waiting)
		time.Sleep(time.Second)
		expect([3]int32{1, 1, 0})
	})
}
