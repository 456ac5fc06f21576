// Package statuspage shows the status service as a read-only page that updates itself.
package statuspage

import (
	"context"
	"embed"
	"encoding/json"
	"io/fs"
	"net/http"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/server/history"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

const (
	// The chart covers samples of load, sampleEvery apart.
	sampleEvery = 2 * time.Second
	samples     = 900
	pageClients = 200
)

//go:embed static
var static embed.FS

// Page is an http.Handler.
type Page struct {
	service apilbv1grpc.StatusServiceServer
	mux     *http.ServeMux

	mu      sync.Mutex
	history []sample
}

type sample struct {
	// Time is in Unix milliseconds, and Rates in requests a second by server.
	Time  int64              `json:"time"`
	Rates map[string]float64 `json:"rates"`
}

// New returns the page for a service.
func New(service apilbv1grpc.StatusServiceServer) *Page {
	p := &Page{service: service, mux: http.NewServeMux(), history: []sample{}}
	files, _ := fs.Sub(static, "static") // The folder is embedded above.
	p.mux.Handle("/", http.FileServerFS(files))
	p.mux.HandleFunc("/status.json", p.status)
	p.mux.HandleFunc("/history.json", func(w http.ResponseWriter, _ *http.Request) {
		p.mu.Lock()
		chart := p.history
		p.mu.Unlock()
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(chart) // The browser has gone.
	})
	return p
}

func (p *Page) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	p.mux.ServeHTTP(w, r)
}

func (p *Page) status(w http.ResponseWriter, r *http.Request) {
	status, err := p.service.GetStatus(r.Context(), &apilbv1.GetStatusRequest{MaxClients: pageClients, MaxChanges: history.Limit})
	var text []byte
	if err == nil {
		text, err = protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(status)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(text) // The browser has gone.
}

// Record samples the servers' load for the chart, until ctx ends.
func (p *Page) Record(ctx context.Context, servers func() []*apilbv1.ServerStatus) {
	wait.UntilWithContext(ctx, func(context.Context) {
		next := sample{Time: time.Now().UnixMilli(), Rates: map[string]float64{}}
		for _, s := range servers() {
			next.Rates[s.GetName()] = s.GetRequestRate()
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.history = append(p.history[max(len(p.history)-samples+1, 0):], next)
	}, sampleEvery)
}
