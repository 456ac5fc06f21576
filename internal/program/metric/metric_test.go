package metric

import (
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

func scrape(t *testing.T, registry *prometheus.Registry) (series []string) {
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range families {
		for _, m := range f.GetMetric() {
			series = append(series, fmt.Sprintf("%v %s %v", f.GetType(), f.GetName(), m.GetCounter().GetValue()+m.GetGauge().GetValue()))
		}
	}
	return series
}

func TestValuesAreReadWhenScrapedAndABadLabelLosesOnlyItsSeries(t *testing.T) {
	var n atomic.Int64
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(Counter("calls_total", "Calls.", Int(&n)), Gauge("up", "Up.", func(emit Emit) {
		emit(Bool(true), "\xff")
		emit(Bool(false), "a")
		emit(Bool(true), "b")
	}, "server"))
	n.Store(7)
	if got, want := scrape(t, registry), []string{"COUNTER calls_total 7", "GAUGE up 0", "GAUGE up 1"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
