package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

var cells = []cell{
	{name: "get 1,000", keys: 1000},
	{name: "get 10,000", keys: 10_000},
	{name: "get 1,000 under 12 tags", keys: 1000, tags: 12},
	{name: "get 1,000 of 4 KiB", keys: 1000, valueSize: 4096},
	{name: "put 1,000 with a TTL", keys: 1000, action: putWithTTL},
	{name: "get 10", keys: 10},
	{name: "64 callers get 16", keys: 16, callers: 64},
	{name: "4 callers get 16, 1 ms away", keys: 16, callers: 4, latency: time.Millisecond},
	{name: "64 callers get 16, 1 ms away", keys: 16, callers: 64, latency: time.Millisecond},
	{name: "put 1,000", keys: 1000, action: put},
	{name: "delete 1,000", keys: 1000, action: del},
	{name: "mixed 1,000", keys: 1000, action: mixed},
	{name: "get 1,000, 12 primaries", keys: 1000, primaries: 12},
	{name: "HMGET of 5 fields on 1,000", keys: 1000, action: hmget, valueSize: 16},
	{name: "HSET with EXPIRE on 1,000", keys: 1000, action: hsetWithExpire, valueSize: 16},
	{name: "HSET with EXPIRE, peers routed by hand", keys: 1000, action: hsetWithExpire, valueSize: 16, byHand: true},

	{name: "large: put 100 of 64 KiB", keys: 100, valueSize: 64 << 10, action: put},
	{name: "large: get 100 of 64 KiB", keys: 100, valueSize: 64 << 10},
	{name: "large: get 8 of 1 MiB", keys: 8, valueSize: 1 << 20},
	{name: "one key, 1 caller", keys: 1},
	{name: "one key, 16 callers", keys: 1, callers: 16},
	{name: "one key, 256 callers", keys: 1, callers: 256},
	{name: "one key, 256 callers, single server", keys: 1, callers: 256, on: singleServer},
	{name: "TLS: get 1,000", keys: 1000, on: clusterWithTLS},
	{name: "TLS: get 100 of 64 KiB", keys: 100, valueSize: 64 << 10, on: clusterWithTLS},
	{name: "TLS: 64 callers get 1", keys: 1, callers: 64, on: clusterWithTLS},
	{name: "Sentinel: get 1,000", keys: 1000, on: behindSentinel},
	{name: "Sentinel: 64 callers get 1", keys: 1, callers: 64, on: behindSentinel},
}

var (
	peers   = []string{namePipeline, nameAuto, nameDo, nameDoMulti, nameMGet, nameLoop}
	columns = slices.Concat([]string{nameOurs, nameDoOne, nameNew}, peers, []string{nameCrossSlot, nameRawSockets})
)

// An outcome is the best entrant of each name in one cell.
type outcome struct {
	cell cell
	best map[string]*entrant
}

func (o outcome) ratio(name string) float64 { return o.best[name].timeOver(o.best[nameOurs]) }

// fastestPeer returns "" if no peer ran.
func (o outcome) fastestPeer() (fastest string) {
	for _, name := range peers {
		if o.best[name] != nil && (fastest == "" || o.ratio(name) < o.ratio(fastest)) {
			fastest = name
		}
	}
	return fastest
}

func (s *session) compareWithPeers() {
	var outcomes []outcome
	for _, c := range cells {
		if s.selected.MatchString(c.name) {
			at := s.site(c)
			outcomes = append(outcomes, s.runCell(at, c, contendersFor(at, c)))
			s.stopServers()
		}
	}
	for _, c := range serviceCells {
		if !s.selected.MatchString(c.name) {
			continue
		}
		if o, ran := s.runServiceCell(c); ran {
			outcomes = append(outcomes, o)
		}
	}
	if len(outcomes) == 0 {
		return
	}

	printTable("Their time divided by Open's: above 1, Open is faster",
		slices.Concat([]string{"Workload", "Open, µs", "Fastest peer"}, columns[1:]), outcomes, func(o outcome) []string {
			row := []string{o.cell.name, fmt.Sprintf("%.1f", o.best[nameOurs].median().wall), ""}
			if fastest := o.fastestPeer(); fastest != "" {
				row[2] = fmt.Sprintf("**%.2f**", o.ratio(fastest))
			}
			return append(row, o.each(columns[1:], func(e *entrant) string {
				return strings.TrimSuffix(fmt.Sprintf("%.2f (%s)", o.ratio(e.name), e.tuning), " ()")
			})...)
		})
	withNew := slices.DeleteFunc(slices.Clone(outcomes), func(o outcome) bool { return o.best[nameNew] == nil || o.best[namePipeline] == nil })
	printTable("The go-redis pipeline's time divided by New's", []string{"Workload", "Ratio"}, withNew, func(o outcome) []string {
		return []string{o.cell.name, fmt.Sprintf("%.2f", o.best[namePipeline].timeOver(o.best[nameNew]))}
	})
	printTable("Client CPU in ns per key / allocations per key",
		append([]string{"Workload"}, columns...), outcomes, func(o outcome) []string {
			return append([]string{o.cell.name}, o.each(columns, func(e *entrant) string {
				keys := float64(o.cell.keys)
				return fmt.Sprintf("%.0f / %.2f", e.median().cpu*1000/keys, e.median().allocs/keys)
			})...)
		})
	if s.chart != "" {
		check(os.WriteFile(s.chart, drawChart(outcomes), 0o644))
	}
}

func contendersFor(at site, c cell) []contender {
	all := []contender{ours(at, c), oursOnGoRedis(at, c), rawSockets(at, c)}
	if c.keys == 1 {
		return slices.Concat(all, []contender{oursWithDoOne(at)}, oneKeyPeers(at, c))
	}
	return slices.Concat(all, goRedisContenders(at, c), rueidisContenders(at, c))
}

func (o outcome) each(names []string, text func(*entrant) string) []string {
	row := make([]string, len(names))
	for i, name := range names {
		if e := o.best[name]; e != nil {
			row[i] = text(e)
		}
	}
	return row
}

// deleteBatches is how many batches are stored for a round of deletes to remove.
const deleteBatches = 50

func (s *session) runCell(at site, c cell, contenders []contender) outcome {
	batches := make([][]task, max(c.callers, 1))
	if c.action == del {
		batches = make([][]task, deleteBatches)
	}
	for n := range batches {
		batches[n] = c.tasks(n)
	}
	loader, closeLoader := newClient(at)
	defer closeLoader()
	fill := func() { store(s.ctx, loader, slices.Concat(batches...)) }
	fill()

	var entrants []*entrant
	for _, contender := range contenders {
		defer contender.close()
		if contender.name != nameOurs && !s.only.MatchString(contender.name) {
			continue
		}
		e := &entrant{name: contender.name, tuning: contender.tuning}
		for _, tasks := range batches {
			e.callers = append(e.callers, contender.prepare(tasks))
		}
		if c.action == del {
			e.callers, e.once, e.reset = nil, e.callers, fill
		}
		entrants = append(entrants, e)
	}
	s.race(entrants)

	o := outcome{c, map[string]*entrant{}}
	for _, e := range entrants {
		if best := o.best[e.name]; best == nil || e.timeOver(entrants[0]) < best.timeOver(entrants[0]) {
			o.best[e.name] = e
		}
	}
	return o
}

func printTable[T any](title string, header []string, rows []T, format func(T) []string) {
	fmt.Printf("\n%s\n\n| %s |\n|%s\n", title, strings.Join(header, " | "), strings.Repeat("---|", len(header)))
	for _, row := range rows {
		fmt.Printf("| %s |\n", strings.Join(format(row), " | "))
	}
}
