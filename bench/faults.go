package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

// faultDeadline is the deadline of a call, unless its scenario names another.
const faultDeadline = 200 * time.Millisecond

// A scenario is a fault, and the rows of a table that say what each client did.
type scenario struct {
	name string
	run  func(*faultRun)
}

// mostlyWaiting names the scenarios that wait for timeouts and leave the servers
// alone. Those that follow one another run side by side.
var mostlyWaiting = []string{"loss", "proxy", "idle", "addresses"}

// measureFaults runs the scenarios whose names, such as faults/frozen, are
// selected. In each, the first node of three is the sick one.
func (s *session) measureFaults() {
	logging.Disable() // go-redis logs each failed dial
	contenders := slices.DeleteFunc(slices.Clone(faultContenders), func(c faultContender) bool {
		return !s.only.MatchString(c.name)
	})
	header := []string{""}
	for _, c := range contenders {
		header = append(header, c.name)
	}
	for _, table := range []struct {
		title     string
		scenarios []scenario
	}{
		{"Faults: what one call returns, with 300 keys and a 200 ms deadline", []scenario{
			{"frozen", (*faultRun).frozenNode}, {"killed", (*faultRun).killedNode},
			{"migrating", (*faultRun).migratingSlot}, {"cut", (*faultRun).cutReply},
		}},
		{"Overload: calls of 10 keys that succeed in time, as a share of what the node can take", []scenario{
			{"overload/writes/1.2", overload(writing, 1.2)}, {"overload/writes/2", overload(writing, 2)},
			{"overload/writes/5", overload(writing, 5)}, {"overload/reads/1.2", overload(reading, 1.2)},
			{"overload/reads/2", overload(reading, 2)}, {"overload/reads/5", overload(reading, 5)},
			{"overload/crowd", (*faultRun).crowd},
		}},
		{"Networks: calls with a 200 ms deadline", []scenario{
			{"tiny", (*faultRun).tinyBesideLarge}, {"silence", (*faultRun).longSilence}, {"loss", (*faultRun).packetLoss},
			{"proxy", (*faultRun).lossyProxy},
			{"idle", (*faultRun).deadIdleConnections}, {"addresses", (*faultRun).newAddresses},
		}},
		{"Ordinary trouble: calls that fail", []scenario{
			{"stall", (*faultRun).stalls}, {"far", (*faultRun).farCluster}, {"full", (*faultRun).fullNode},
			{"sentinel", (*faultRun).plannedFailover},
			{"pause", (*faultRun).pausedWrites},
		}},
		{"The tail: the p99 of a read of 30 keys from replicas", []scenario{{"tail", (*faultRun).stallingReplica}}},
	} {
		if rows := s.runScenarios(table.scenarios, contenders); len(rows) > 0 {
			printTable(table.title, header, rows, slices.Clone)
		}
	}
}

func (s *session) runScenarios(scenarios []scenario, contenders []faultContender) (rows [][]string) {
	var (
		runs    []*faultRun
		running sync.WaitGroup
		shared  bool // the scenarios that are running mostly wait
		cluster *realcluster.Cluster
	)
	for _, sc := range scenarios {
		if !s.selected.MatchString("faults/" + sc.name) {
			continue
		}
		waits := slices.Contains(mostlyWaiting, sc.name)
		if !waits || !shared {
			running.Wait()
			cluster = s.cluster(3)
		}
		run := &faultRun{ctx: s.ctx, cluster: cluster, contenders: contenders}
		if runs, shared = append(runs, run), waits; waits {
			running.Go(func() { sc.run(run) })
		} else {
			sc.run(run)
		}
	}
	running.Wait()
	for _, run := range runs {
		rows = append(rows, run.rows...)
	}
	return rows
}

// A faultRun is one run of a scenario.
type faultRun struct {
	ctx        context.Context
	cluster    *realcluster.Cluster
	contenders []faultContender
	rows       [][]string
}

// A subject is a contender's client, with a network of its own.
type subject struct {
	ctx    context.Context
	column int
	net    faultnet.Dialer
	call   faultCall
	close  func()
}

// addRow returns a func that fills in a subject's cell of a new row. Subjects
// may call it at the same time.
func (r *faultRun) addRow(label string) func(c *subject, format string, args ...any) {
	row := make([]string, 1+len(r.contenders))
	row[0] = label
	r.rows = append(r.rows, row)
	return func(c *subject, format string, args ...any) { row[c.column] = fmt.Sprintf(format, args...) }
}

// tasks returns n tasks with values of the given size, on the sick node or on
// all nodes, and stores them.
func (r *faultRun) tasks(n, valueSize int, onSickNode bool) []task {
	var tasks []task
	for i := 0; len(tasks) < n; i++ {
		key := fmt.Sprintf("fault:%07d:%06d", valueSize, i)
		if !onSickNode || r.cluster.NodeOf(key) == 0 {
			tasks = append(tasks, task{key: key, value: strings.Repeat(key, valueSize/len(key)+1)[:valueSize]})
		}
	}
	r.store(tasks)
	return tasks
}

func (r *faultRun) store(tasks []task) {
	for _, t := range tasks {
		check(r.cluster.Admin(r.cluster.NodeOf(t.key)).Set(r.ctx, t.key, t.value, 0).Err())
	}
}

func (r *faultRun) sickAddr() string { return r.cluster.Addrs()[0] }

// connect returns a subject for each contender that can do what. Each has done
// it to tasks a few times, so it knows the cluster and has connections.
func (r *faultRun) connect(what verb, tasks []task) []*subject {
	return r.connectAt(what, tasks, func(c *subject) site { return site{addrs: r.cluster.Addrs(), dial: c.net.Dial} })
}

func (r *faultRun) connectAt(what verb, tasks []task, at func(*subject) site) (subjects []*subject) {
	for i, contender := range r.contenders {
		if what == reading || !contender.readsOnly {
			c := &subject{ctx: r.ctx, column: 1 + i}
			c.call, c.close = contender.connect(at(c), primaries)
			c.warm(what, tasks)
			subjects = append(subjects, c)
		}
	}
	return subjects
}

func (c *subject) warm(what verb, tasks []task) {
	for range 20 {
		if sum := c.call(c.ctx, what, tasks); sum.done+sum.refused < len(tasks) {
			check(fmt.Errorf("a call failed before the fault: %+v", sum))
		}
	}
}

// An attempt is a call that has returned.
type attempt struct {
	tally
	start, end time.Time
	succeeded  bool // every item was done, within the deadline
}

func (a attempt) took() time.Duration { return a.end.Sub(a.start) }

func (c *subject) try(deadline time.Duration, what verb, tasks []task) attempt {
	a := attempt{start: time.Now()}
	ctx, cancel := context.WithTimeout(c.ctx, deadline)
	defer cancel()
	a.tally = c.call(ctx, what, tasks)
	a.end = time.Now()
	a.succeeded = a.done == len(tasks) && a.took() <= deadline
	return a
}

// offer starts n calls at a fixed interval, however the earlier ones fare, as a
// service's users do. It returns a func that waits for them all.
func (c *subject) offer(n int, interval time.Duration, what verb, tasks []task) (wait func() []attempt) {
	return c.offerWithin(faultDeadline, n, interval, what, tasks)
}

func (c *subject) offerWithin(deadline time.Duration, n int, interval time.Duration, what verb, tasks []task) (wait func() []attempt) {
	attempts := make([]attempt, n)
	var calls sync.WaitGroup
	start := time.Now()
	for i := range attempts {
		time.Sleep(time.Until(start.Add(time.Duration(i) * interval)))
		calls.Go(func() { attempts[i] = c.try(deadline, what, tasks) })
	}
	return func() []attempt {
		calls.Wait()
		return attempts
	}
}

// together runs f for every subject at once. It is for scenarios that mostly wait.
func together(subjects []*subject, f func(*subject)) {
	var all sync.WaitGroup
	for _, c := range subjects {
		all.Go(func() { f(c) })
	}
	all.Wait()
}

func closeAll(subjects []*subject) { together(subjects, func(c *subject) { c.close() }) }

func medianTime(attempts []attempt) time.Duration { return timeAt(attempts, 0.5) }

// timeAt returns a quantile of the time that attempts took.
func timeAt(attempts []attempt, q float64) time.Duration {
	times := make([]float64, len(attempts))
	for i, a := range attempts {
		times[i] = float64(a.took())
	}
	return time.Duration(quantile(times, q))
}

func formatTime(d time.Duration) string {
	switch {
	case d < time.Millisecond:
		return "under 1 ms"
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	}
	return fmt.Sprintf("%.1f s", d.Seconds())
}
