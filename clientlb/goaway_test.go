package clientlb_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

// goAwayOften makes each server end its connection after every third create, as --goaway-chance does. It counts how often.
func goAwayOften(servers []*fake) *atomic.Int64 {
	var creates, goAways atomic.Int64
	for _, f := range servers {
		f.setBefore(func(w http.ResponseWriter, req *http.Request) bool {
			if req.Method == http.MethodPost && creates.Add(1)%3 == 0 {
				goAways.Add(1)
				w.Header().Set("Connection", "close")
			}
			return true
		})
	}
	return &goAways
}

// createMany returns the error of each create, by its body. The writers are out of step, so that some meet a GOAWAY on its way.
func (r *rig) createMany(chunked bool) map[string]error {
	var (
		mu      sync.Mutex
		writers sync.WaitGroup
		results = map[string]error{}
	)
	for writer := range 8 {
		writers.Go(func() {
			for i := range 25 {
				time.Sleep(time.Duration(writer) * 37 * time.Microsecond)
				name := fmt.Sprintf("pod-%d-%d.", writer, i)
				var body io.Reader = strings.NewReader(name)
				if chunked {
					body = io.MultiReader(body)
				}
				_, err := r.do(http.MethodPost, podsPath, body)
				mu.Lock()
				results[name] = err
				mu.Unlock()
			}
		})
	}
	writers.Wait()
	return results
}

func TestCreatesUnderFrequentGoAways(t *testing.T) {
	for name, row := range map[string]struct{ alone, chunked, mayFail bool }{
		"three servers, replayable": {},
		"three servers, chunked":    {chunked: true},
		"one server, replayable":    {alone: true},
		// Nothing is withheld, and net/http cannot send such a body again either.
		"one server, chunked": {alone: true, chunked: true, mayFail: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				r := newRig(t, clientlb.Options{})
				servers := []*fake{r.a, r.b, r.c}
				if row.alone {
					r = open(t, configFor(r.a.URL), clientlb.Options{})
				}
				goAways := goAwayOften(servers)
				results := r.createMany(row.chunked)
				time.Sleep(time.Minute)

				stored := map[string]int{}
				for _, f := range servers {
					for _, request := range f.seen() {
						stored[strings.TrimPrefix(request, "POST ")]++
					}
				}
				for body, times := range stored {
					_, sent := results[body]
					if !sent || times > 1 {
						t.Errorf("%q was stored %d times, and is a whole body: %t", body, times, sent)
					}
				}
				for body, err := range results {
					if clientlb.IsOutcomeUnknown(err) || (err == nil) != (stored[body] > 0) || err != nil && !row.mayFail {
						t.Errorf("%q was stored %d times, and its caller got %v", body, stored[body], err)
					}
				}
				if goAways.Load() < 20 {
					t.Errorf("there were only %d GOAWAYs", goAways.Load())
				}
			})
		})
	}
}
