package main

import (
	"fmt"
	"html"
)

// drawChart returns an SVG with a group of bars for each cell: each
// contender's speed, with redisbatch's as 1.
func drawChart(outcomes []outcome) []byte {
	const (
		width, left, top = 800, 260, 86
		bar, gap         = 10, 12
	)
	series := []struct{ name, colour string }{
		{nameOurs, "#c2410c"}, {nameDo, "#6d28d9"}, {nameDoMulti, "#1d4ed8"}, {nameMGet, "#93c5fd"},
		{namePipeline, "#15803d"}, {nameAuto, "#86efac"}, {nameRawSockets, "#a3a3a3"},
	}
	fastest := 1.0
	for _, o := range outcomes {
		for name := range o.best {
			fastest = max(fastest, 1/o.ratio(name))
		}
	}
	unit := (width - left - 40) / fastest // the length of redisbatch's bar

	var body []byte
	add := func(format string, args ...any) { body = fmt.Appendf(body, format+"\n", args...) }

	add(`<text x="12" y="20" font-size="14" font-weight="bold">Speed relative to redisbatch Open (longer is faster)</text>`)
	for i, s := range series {
		x, y := 12+i%3*220, 30+i/3*16
		add(`<rect x="%d" y="%d" width="10" height="10" fill="%s"/><text x="%d" y="%d">%s</text>`, x, y, s.colour, x+15, y+9, s.name)
	}
	y := top
	for _, o := range outcomes {
		add(`<text x="%d" y="%d" text-anchor="end">%s</text>`, left-8, y+2*bar, html.EscapeString(o.cell.name))
		for _, s := range series {
			if o.best[s.name] == nil {
				continue
			}
			speed := 1 / o.ratio(s.name)
			length := int(speed * unit)
			add(`<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/><text x="%d" y="%d" font-size="9">%.2f</text>`,
				left, y, length, bar-1, s.colour, left+length+4, y+bar-2, speed)
			y += bar
		}
		y += gap
	}
	add(`<path d="M%d %dV%d" stroke="#c2410c" stroke-opacity="0.4"/>`, left+int(unit), top-4, y-gap+4)
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, width, y, body)
}
