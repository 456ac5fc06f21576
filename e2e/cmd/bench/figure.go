package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/apilb/apilb/e2e/cluster"
)

// figure is one row of the result. Lower is better, unless it is a rate.
type figure struct {
	Scenario, Name string
	// Values are by contender.
	Values map[string]float64
	// Limits are the targets of the contenders that have one, as they stood in this run.
	Limits map[string]float64
	Rate   bool `json:",omitempty"`
	// Series, if set, is each contender's value over time, five seconds apart.
	Series map[string][]float64 `json:",omitempty"`
}

type limits = map[string]float64

func (b *bench) add(name string, values map[string]float64, targets limits) {
	b.figures = append(b.figures, figure{Scenario: b.name, Name: name, Values: values, Limits: targets})
}

// rate adds a figure of which more is better.
func (b *bench) rate(name string, values map[string]float64) {
	b.figures = append(b.figures, figure{Scenario: b.name, Name: name, Values: values, Rate: true})
}

// solo adds a figure that has one contender.
func (b *bench) solo(name string, value, limit float64) {
	b.add(name, map[string]float64{apilb: value}, limits{apilb: limit})
}

// note adds one that has no target.
func (b *bench) note(name string, value float64) { b.add(name, map[string]float64{apilb: value}, nil) }

func store(t cluster.T, path string, figures []figure) {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	cluster.Must(t, err)
	for _, f := range figures {
		if err := json.NewEncoder(file).Encode(f); err != nil {
			// The run's other figures are still worth having.
			t.Errorf("saving %q of %s: %v", f.Name, f.Scenario, err)
		}
	}
	cluster.Must(t, file.Close())
}

func load(t cluster.T, path string) []figure {
	text, err := os.ReadFile(path)
	cluster.Must(t, err)
	var figures []figure
	for line := range strings.Lines(string(text)) {
		var f figure
		cluster.Must(t, json.Unmarshal([]byte(line), &f))
		figures = append(figures, f)
	}
	return figures
}

// row is a figure's worst values over all runs.
type row struct {
	figure
	misses []string
}

func worst(figures []figure) []*row {
	var rows []*row
	for _, f := range figures {
		i := slices.IndexFunc(rows, func(r *row) bool { return r.Scenario == f.Scenario && r.Name == f.Name })
		if i < 0 {
			i, rows = len(rows), append(rows, &row{figure: f})
			rows[i].Values = maps.Clone(f.Values)
		}
		r := rows[i]
		for _, contender := range slices.Sorted(maps.Keys(f.Values)) {
			value := f.Values[contender]
			if f.Rate {
				r.Values[contender] = min(r.Values[contender], value)
			} else {
				r.Values[contender] = max(r.Values[contender], value)
			}
			if limit, set := f.Limits[contender]; set && value > limit {
				r.misses = append(r.misses, fmt.Sprintf("%s %s > %s", contender, number(value), number(limit)))
			}
		}
	}
	return rows
}

func number(value float64) string {
	if value >= 1000 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}

// headlines are the rows of the summary, in its own words. The README repeats them.
var headlines = []struct{ scenario, name, label string }{
	{"hang", readsFailed, "One hangs for a minute: failed reads, of 1,800"},
	{"hang", slowestRead, "One hangs: slowest read, s"},
	{"hang", informerAge, "One hangs: stalest informer, s"},
	{"lose-etcd", slowestRead, "One loses etcd: slowest read, s"},
	{"slow-etcd", readP90, "One has a slow etcd: read p90, s"},
	{"time-travel", wentBackwards, "One has a lagging cache: reads that went back in time"},
	{"etcd-stall", writesFailed, "etcd stalls for all: failed writes, of 264"},
}

// printFigures prints Markdown: the summary, and then the other rows. Targets that were missed go to stderr.
func printFigures(figures []figure) {
	rows := worst(figures)
	for _, r := range rows {
		for _, miss := range r.misses {
			fmt.Fprintf(os.Stderr, "missed: %s, %s: %s\n", r.Scenario, r.Name, miss)
		}
	}
	var t table
	for _, h := range headlines {
		if i := slices.IndexFunc(rows, func(r *row) bool { return r.Scenario == h.scenario && r.Name == h.name }); i >= 0 {
			// It is there only to show that a scenario bites.
			delete(rows[i].Values, naive)
			t.print([]string{"Three apiservers"}, []string{h.label}, rows[i].Values)
			rows = slices.Delete(rows, i, i+1)
		}
	}
	for _, r := range rows {
		t.print([]string{"Scenario", "Figure"}, []string{r.Scenario, r.Name}, r.Values)
	}
}

// table prints rows, and starts again wherever the columns change.
type table struct{ columns []string }

func (t *table) print(headings, cells []string, values map[string]float64) {
	contenders := slices.SortedFunc(maps.Keys(values), func(a, b string) int {
		return slices.Index(contenderOrder, a) - slices.Index(contenderOrder, b)
	})
	if next := slices.Concat(headings, contenders); !slices.Equal(next, t.columns) {
		t.columns = next
		fmt.Printf("\n| %s |\n|%s%s\n", strings.Join(next, " | "), strings.Repeat("---|", len(headings)), strings.Repeat("--:|", len(contenders)))
	}
	for _, contender := range contenders {
		cells = append(cells, number(values[contender]))
	}
	fmt.Printf("| %s |\n", strings.Join(cells, " | "))
}
