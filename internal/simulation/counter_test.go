package simulation

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"time"
)

const counterPath = busyPath + "/counter"

// stage is how far a server has got with a write.
type stage string

const (
	headersRead stage = "headers read"
	bodyAsked   stage = "body asked for"
	bodyRead    stage = "body read"
	applied     stage = "applied"
)

// counter is an object that all the servers store in one etcd.
type counter struct {
	// reached is called as a server gets to each stage of a write.
	reached func(*apiserver, stage)

	mu     sync.Mutex
	values []int
}

func (c *counter) store(value int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.values = append(c.values, value)
}

// stepBack returns the first value that replaced a higher one, with that one, or else nil.
func (c *counter) stepBack() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := 1; i < len(c.values); i++ {
		if c.values[i] < c.values[i-1] {
			return []int{c.values[i-1], c.values[i]}
		}
	}
	return nil
}

// work takes a little time, and all of any pause that begins meanwhile.
func (s *apiserver) work() {
	s.AwaitResume()
	time.Sleep(ms/10 + rand.N(ms))
	s.AwaitResume()
}

// patchCounter applies every body that it gets, even if the caller has gone. A real apiserver does so only if it wins a race.
func (s *apiserver) patchCounter(w http.ResponseWriter, r *http.Request) {
	s.counter.reached(s, headersRead)
	s.work()
	// Go's server asks for the body at the first read, which then waits for it.
	time.AfterFunc(time.Microsecond, func() { s.counter.reached(s, bodyAsked) })
	var patch struct {
		Data struct {
			Count int `json:",string"`
		}
	}
	err := json.NewDecoder(r.Body).Decode(&patch)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.counter.reached(s, bodyRead)
	s.work()
	s.counter.store(patch.Data.Count)
	s.counter.reached(s, applied)
	s.work()
	fmt.Fprintf(w, `{"metadata":{"resourceVersion":"%d"}}`, versionAt(s.born, time.Now()))
}

// setCounter reports whether a server confirmed the value.
func (c *client) setCounter(value int) bool {
	body := strings.NewReader(fmt.Sprintf(`{"data":{"count":"%d"}}`, value))
	req, _ := http.NewRequestWithContext(c.cluster.Context(), http.MethodPatch, c.url+counterPath, body)
	req.Header.Set("Content-Type", "application/merge-patch+json")
	resp, err := c.http.Do(req)
	if err != nil {
		return false
	}
	resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}
