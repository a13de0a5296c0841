package lane

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const ms = time.Millisecond

func chunkWith(budget time.Duration, writes bool, now time.Time) *Chunk {
	return &Chunk{QueuedAt: now, Deadline: now.Add(budget), Writes: writes, Items: 1, Commands: 1, Caller: NewCaller()}
}

func TestWhichChunksStayUnsentInASilence(t *testing.T) {
	for name, c := range map[string]struct {
		overdue, latency, budget time.Duration
		writes, want             bool
	}{
		"replies come":                  {0, ms, time.Minute, true, false},
		"a patient read":                {20 * ms, ms, time.Second, false, true},
		"a hasty read":                  {time.Second, ms, 200 * ms, false, false},
		"a hasty write, early on":       {100 * ms, ms, 200 * ms, true, false},
		"a hasty write, long after":     {200 * ms, ms, 200 * ms, true, true},
		"the same, to a far node":       {200 * ms, 50 * ms, 200 * ms, true, false},
		"a second, to a very slow node": {time.Second, 300 * ms, time.Second, false, false},
	} {
		l, now := lane{overdue: c.overdue, latency: latency{usual: c.latency}}, time.Now()
		assert.Equal(t, c.want, l.defers(chunkWith(c.budget, c.writes, now), now), name)
	}
}

func TestWhichChunksSkipASilentNode(t *testing.T) {
	for name, c := range map[string]struct {
		silence, budget, maxSilence time.Duration
		want                        bool
	}{
		"under a second":       {900 * ms, 10 * ms, 10 * ms, false},
		"hasty":                {time.Second, 400 * ms, 0, true},
		"it may outwait it":    {time.Second, 600 * ms, 0, false},
		"patient":              {time.Hour, 3 * time.Second, 0, false},
		"past its MaxSilence":  {2 * time.Second, time.Hour, 2 * time.Second, true},
		"under its MaxSilence": {time.Second, time.Hour, 2 * time.Second, false},
	} {
		h, now := health{silence: c.silence}, time.Now()
		chunk := chunkWith(c.budget, false, now)
		chunk.MaxSilence = c.maxSilence
		assert.Equal(t, c.want, h.skips(chunk, now), name)
	}
}

func TestAQueueKeepsTheOrderOfArrivalAndItsSums(t *testing.T) {
	var q queue
	start, chunks := time.Now(), map[int]*Chunk{}
	for _, n := range []int{2, 4, 1, 3, 5} {
		chunks[n] = &Chunk{Items: n, QueuedAt: start.Add(time.Duration(n))}
		q.push(chunks[n])
	}
	q.remove(chunks[3])
	q.remove(chunks[5])
	assert.Equal(t, 7, q.items)
	var order []int
	q.take(always, func(c *Chunk) { order = append(order, c.Items) })
	assert.Equal(t, []int{1, 2, 4}, order)
	assert.Zero(t, q)
}

// feed has a lane take one answer every 10 ms, with the latency of each in turn.
func feed(l *lane, now time.Time, count int, took func(i int) time.Duration) time.Time {
	for i := range count {
		now = now.Add(10 * ms)
		l.observe(&entry{sentAt: now.Add(-took(i)), sample: sample{budget: 200 * ms, cost: 100, load: 1000}}, now)
	}
	return now
}

func TestOnlyAClimbInLatencySetsALimit(t *testing.T) {
	for name, c := range map[string]struct {
		took    func(i int) time.Duration
		limited bool
	}{
		"level":          {func(int) time.Duration { return 5 * ms }, false},
		"jitter":         {func(i int) time.Duration { return 5*ms + time.Duration(i%3)*2*ms }, false},
		"a longer route": {func(int) time.Duration { return 100 * ms }, false},
		"a queue":        {func(i int) time.Duration { return 5*ms + time.Duration(i)*3*ms }, true},
	} {
		var l lane
		now := feed(&l, time.Now(), 20, func(i int) time.Duration { return 5*ms + time.Duration(i%2)*2*ms })
		if name == "a longer route" {
			now = now.Add(95 * ms)
		}
		feed(&l, now, 40, c.took)
		assert.Equal(t, c.limited, l.window.limit > 0, name)
	}
}

func TestAChunkIsShedOnlyOnceItHasWaitedAndCannotFinish(t *testing.T) {
	now := time.Now()
	l := lane{window: window{limit: 100, need: 50 * ms, answeredAt: now, baseline: baseline{base: 20 * ms}}}
	late, timely := chunkWith(40*ms, false, now), chunkWith(time.Second, false, now)
	l.push(late, now)
	l.push(timely, now)
	require.Same(t, late, l.next(now), "there is room")

	l.window.load = 100
	require.Nil(t, l.next(now))
	require.Nil(t, l.next(now))
	assert.Equal(t, Shed, late.Outcome)
	assert.False(t, timely.Back())

	l.window.load = 0
	assert.Same(t, timely, l.next(now))
	assert.Equal(t, math.MaxInt, l.ceiling(), "there is none before a first sample")
}
