package simnet

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

const ms = time.Millisecond

type pair struct {
	*testing.T
	client, server *Host
	listener       net.Listener
}

func withPair(t *testing.T, seed uint64, site Site, test func(pair)) {
	synctest.Test(t, func(t *testing.T) {
		n := New(seed)
		p := pair{T: t, client: n.Host("192.0.2.1", &site), server: n.Host("192.0.2.2", &Site{})}
		p.listener = p.server.Listen()
		test(p)
	})
}

func (p pair) connect() (near, far net.Conn, took time.Duration) {
	start := time.Now()
	near, err := p.client.Dial(p.Context(), "tcp", p.listener.Addr().String())
	if err != nil {
		p.Fatal(err)
	}
	far, _ = p.listener.Accept()
	return near, far, time.Since(start).Truncate(ms)
}

// send returns how long size bytes took to arrive.
func (p pair) send(from, to net.Conn, size int) time.Duration {
	start := time.Now()
	_, _ = from.Write(make([]byte, size))
	if _, err := io.ReadFull(to, make([]byte, size)); err != nil {
		p.Fatal(err)
	}
	return time.Since(start).Truncate(ms)
}

func TestDelayAndBandwidth(t *testing.T) {
	withPair(t, 1, Site{RTT: 30 * ms, Bandwidth: 1e6}, func(p pair) {
		near, far, dial := p.connect()
		got := []time.Duration{dial, p.send(near, far, 1), p.send(far, near, 1e6)}
		if want := []time.Duration{30 * ms, 15 * ms, 1015 * ms}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestLossCostsWhatItDoesInTCP(t *testing.T) {
	count := func(seed uint64) map[time.Duration]int {
		times := map[time.Duration]int{}
		withPair(t, seed, Site{RTT: 100 * ms, Loss: 0.05}, func(p pair) {
			for range 4000 {
				near, far, dial := p.connect()
				times[dial]++
				times[p.send(near, far, 1)]++
			}
		})
		return times
	}
	times := count(1)
	// Nothing lost, one SYN or its answer lost, and a segment lost no, one and two times.
	for took, want := range map[time.Duration]int{100 * ms: 3610, 1100 * ms: 352, 50 * ms: 3800, 350 * ms: 190, 950 * ms: 10} {
		if got := times[took]; got < want*9/10-8 || got > want*11/10+8 {
			t.Errorf("%d took %v, want about %d", got, took, want)
		}
	}
	if again, other := count(1), count(2); again[50*ms] != times[50*ms] || other[50*ms] == times[50*ms] {
		t.Errorf("the seed does not decide: %v, %v and %v", times, again, other)
	}
}

func TestALaterSegmentBringsALostOneSooner(t *testing.T) {
	withPair(t, 1, Site{RTT: 20 * ms}, func(p pair) {
		near, far, _ := p.connect()
		p.client.Isolate(ms)
		_, _ = near.Write([]byte{1})
		time.Sleep(10 * ms)
		if got := p.send(near, far, 1); got != 30*ms {
			t.Errorf("it took %v, want a round trip and a half", got)
		}
	})
}

func TestFaults(t *testing.T) {
	withPair(t, 1, Site{}, func(p pair) {
		p.server.Pause(time.Second)
		near, far, dial := p.connect()
		if took := p.send(near, far, 1); dial != 0 || took != 999*ms {
			t.Errorf("a paused host accepted in %v, and read in %v", dial, took)
		}
		p.server.Isolate(2 * time.Second)
		if _, _, dial := p.connect(); dial != 3*time.Second {
			t.Errorf("two lost SYNs took %v", dial)
		}
		p.client.Forget()
		_, _ = near.Write([]byte{1})
		_ = far.SetDeadline(time.Now().Add(time.Hour))
		if _, err := far.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("a forgotten connection gave %v", err)
		}
		near, far, _ = p.connect()
		near.Close()
		if _, err := far.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("a closed connection gave %v", err)
		}
		p.listener.Close()
		if _, err := p.client.Dial(p.Context(), "tcp", p.listener.Addr().String()); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a closed port gave %v", err)
		}
	})
}

func TestOnlyAnAbortStopsRetransmission(t *testing.T) {
	for linger, want := range map[int]string{-1: "arrived, lost", 0: "arrived"} {
		withPair(t, 1, Site{RTT: 10 * ms}, func(p pair) {
			near, far, _ := p.connect()
			_, _ = io.WriteString(near, "arrived")
			p.server.Isolate(time.Second)
			_, _ = io.WriteString(near, ", lost")
			time.Sleep(500 * ms)
			_ = near.(*conn).SetLinger(linger)
			near.Close()
			got, _ := io.ReadAll(far)
			if string(got) != want {
				t.Errorf("with a linger of %d, got %q, want %q", linger, got, want)
			}
		})
	}
}
