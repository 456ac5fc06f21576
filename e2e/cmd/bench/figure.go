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

// figure is one row of the result. Lower is better in all of them.
type figure struct {
	Scenario, Name string
	// Values are by contender.
	Values map[string]float64
	// Limits are the targets of the contenders that have one, as they stood in this run.
	Limits map[string]float64
	// Series, if set, is each contender's value over time, five seconds apart.
	Series map[string][]float64 `json:",omitempty"`
}

type limits = map[string]float64

func (b *bench) add(name string, values map[string]float64, targets limits) {
	b.figures = append(b.figures, figure{Scenario: b.name, Name: name, Values: values, Limits: targets})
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
	runs   int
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
		r.runs++
		for _, contender := range slices.Sorted(maps.Keys(f.Values)) {
			value := f.Values[contender]
			r.Values[contender] = max(r.Values[contender], value)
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

// printFigures prints Markdown, with a new table wherever the contenders change.
func printFigures(figures []figure) {
	var columns []string
	for _, r := range worst(figures) {
		next := slices.SortedFunc(maps.Keys(r.Values), func(a, b string) int {
			return slices.Index(contenderOrder, a) - slices.Index(contenderOrder, b)
		})
		if !slices.Equal(next, columns) {
			columns = next
			fmt.Printf("\n| Scenario | Figure | %s | Targets |\n|---|---|%s---|\n", strings.Join(columns, " | "), strings.Repeat("--:|", len(columns)))
		}
		cells := []string{r.Scenario, r.Name}
		for _, contender := range columns {
			cells = append(cells, number(r.Values[contender]))
		}
		verdict := ""
		if len(r.misses) > 0 {
			verdict = "**missed**: " + strings.Join(r.misses, "; ")
		} else if len(r.Limits) > 0 {
			verdict = fmt.Sprintf("met in %d of %d", r.runs, r.runs)
		}
		fmt.Printf("| %s | %s |\n", strings.Join(cells, " | "), verdict)
	}
}
