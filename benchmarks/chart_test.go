package benchmarks

import (
	"bytes"
	"fmt"
	"math"
)

// chart draws each ratio as a bar from 1x, on a logarithmic scale, with its spread and its target.
func chart(results []result) []byte {
	const rowHeight, top, width, parity, perDoubling = 24, 44, 860, 440, 66
	x := func(ratio float64) float64 { return parity + perDoubling*math.Log2(ratio) }
	bottom := top + rowHeight*len(results)

	var svg bytes.Buffer
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	draw(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`, width, bottom+28)
	draw(`<rect width="100%%" height="100%%" fill="white"/>`)
	draw(`<text x="12" y="22">Our throughput over the alternative's: median, range of the rounds, and target (orange)</text>`)
	for ratio := 0.5; ratio <= 32; ratio *= 2 {
		draw(`<path d="M%.0f %dV%d" stroke="#ddd"/><text x="%.0[1]f" y="%[4]d" text-anchor="middle">%gx</text>`, x(ratio), top, bottom, bottom+18, ratio)
	}
	for i, r := range results {
		y := top + rowHeight*i + rowHeight/2
		draw(`<text x="330" y="%d" text-anchor="end">%s, against %s</text>`, y+4, r.name, r.rival)
		draw(`<path d="M%d %dH%.1f" stroke="#3b7dd8" stroke-width="14"/>`, parity, y, x(r.median))
		draw(`<path d="M%.1f %dH%.1f" stroke="black"/>`, x(r.low), y, x(r.high))
		draw(`<path d="M%.1f %dv20" stroke="#e8710a" stroke-width="2"/>`, x(r.target), y-10)
		draw(`<text x="%.1f" y="%d">%.2fx</text>`, x(max(r.high, r.target, 1))+8, y+4, r.median)
	}
	draw(`</svg>`)
	return svg.Bytes()
}
