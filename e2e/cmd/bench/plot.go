package main

import (
	"image/color"
	"path/filepath"
	"slices"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"

	"github.com/apilb/apilb/e2e/cluster"
)

var colours = map[string]color.RGBA{
	guide: {153, 153, 153, 255}, tuned: {230, 159, 0, 255}, nginx: {0, 158, 115, 255}, envoyStatic: {204, 121, 167, 255},
	balanced: {0, 90, 170, 255},
}

func newPlot(title, x, y string) *plot.Plot {
	plot.DefaultFont.Variant, plotter.DefaultFont.Variant = "Sans", "Sans"
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text, p.Legend.Top = title, x, y, true
	return p
}

func draw(t cluster.T, figures []figure, dir string) {
	rows := worst(figures)
	drawAges(t, rows, filepath.Join(dir, "informer-age.png"))
	for _, r := range rows {
		if r.Series != nil {
			drawSpread(t, r, filepath.Join(dir, "rolling-restart.png"))
		}
	}
}

func drawAges(t cluster.T, rows []*row, path string) {
	rows = slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return r.Name != informerAge || r.Values[guide] == 0 })
	p := newPlot("How stale an informer got when one of three apiservers failed (lower is better)", "", "seconds, on a log scale")
	p.Y.Scale, p.Y.Min, p.Y.Max, p.X.Min, p.X.Max = plot.LogScale{}, 0.1, 100, -0.5, float64(len(rows))+0.5
	p.Y.Tick.Marker = plot.ConstantTicks{{Value: 0.1, Label: "0.1"}, {Value: 1, Label: "1"}, {Value: 10, Label: "10"}, {Value: 100, Label: "100"}}
	var ticks plot.ConstantTicks
	for i, r := range rows {
		ticks = append(ticks, plot.Tick{Value: float64(i), Label: r.Scenario})
		for j, name := range []string{guide, nginx, envoyStatic, tuned, balanced} {
			x, y := float64(i)+(float64(j)-2.5)*0.17, r.Values[name]
			bar, err := plotter.NewPolygon(plotter.XYs{{X: x, Y: 0.1}, {X: x, Y: y}, {X: x + 0.16, Y: y}, {X: x + 0.16, Y: 0.1}})
			cluster.Must(t, err)
			bar.Color, bar.Width = colours[name], 0
			label, err := plotter.NewLabels(plotter.XYLabels{XYs: plotter.XYs{{X: x + 0.08, Y: y * 1.05}}, Labels: []string{strconv.FormatFloat(y, 'g', 2, 64)}})
			cluster.Must(t, err)
			label.TextStyle[0].XAlign, label.TextStyle[0].Font.Size = text.XCenter, 8
			p.Add(bar, label)
			if i == 0 {
				p.Legend.Add(name, bar)
			}
		}
	}
	p.X.Tick.Marker = ticks
	cluster.Must(t, p.Save(28*vg.Centimeter, 10*vg.Centimeter, path))
}

func drawSpread(t cluster.T, r *row, path string) {
	p := newPlot("Load during and after a rolling restart (1 is even)", "seconds", "busiest apiserver ÷ mean")
	for _, name := range contenderOrder {
		var points plotter.XYs
		for i, value := range r.Series[name] {
			points = append(points, plotter.XY{X: 5 * float64(i), Y: value})
		}
		if len(points) > 0 {
			line, err := plotter.NewLine(points)
			cluster.Must(t, err)
			line.Color, line.Width = colours[name], 2
			p.Add(line)
			p.Legend.Add(name, line)
		}
	}
	p.Y.Min, p.Y.Max = 1, 3
	cluster.Must(t, p.Save(24*vg.Centimeter, 10*vg.Centimeter, path))
}
