// Package metric makes Prometheus collectors that read their values when scraped.
package metric

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

// Emit reports one series.
type Emit func(value float64, labelValues ...string)

// Source reports all of a metric's series.
type Source func(Emit)

// Counter returns a collector for a counter.
func Counter(name, help string, source Source, labels ...string) prometheus.Collector {
	return collector{prometheus.NewDesc(name, help, labels, nil), prometheus.CounterValue, source}
}

// Gauge returns a collector for a gauge.
func Gauge(name, help string, source Source, labels ...string) prometheus.Collector {
	return collector{prometheus.NewDesc(name, help, labels, nil), prometheus.GaugeValue, source}
}

// Int is the source of a metric without labels.
func Int(n *atomic.Int64) Source { return func(emit Emit) { emit(float64(n.Load())) } }

// Bool returns 1 for true.
func Bool(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

type collector struct {
	desc   *prometheus.Desc
	kind   prometheus.ValueType
	source Source
}

func (c collector) Describe(out chan<- *prometheus.Desc) { out <- c.desc }

func (c collector) Collect(out chan<- prometheus.Metric) {
	c.source(func(value float64, labelValues ...string) {
		if m, err := prometheus.NewConstMetric(c.desc, c.kind, value, labelValues...); err == nil {
			out <- m
		}
	})
}
