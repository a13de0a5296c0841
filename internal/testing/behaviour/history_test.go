package behaviour

import (
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
)

// A history is what concurrent callers asked and were told. It is correct if, for
// each key, the ops can be put in one order that explains every answer, in which
// each op lies within its call and keeps its place among the ops of that call.
type history struct {
	start time.Time
	ticks atomic.Int64

	mu     sync.Mutex
	calls  map[string][]keyCall // by key
	faults []string
}

// A moment has a tick beside its time, because in virtual time many share a time.
type moment struct {
	tick int64
	time time.Duration
}

// A keyCall is the part of a call that concerns one key.
type keyCall struct {
	caller           int
	called, returned moment
	steps            []step
	results          []redisbatch.Result
}

func newHistory() *history { return &history{start: time.Now(), calls: map[string][]keyCall{}} }

func (h *history) now() moment { return moment{h.ticks.Add(1), time.Since(h.start)} }

// add records a call that has just returned.
func (h *history) add(caller int, called moment, steps []step, results []redisbatch.Result) {
	returned := h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	for i, s := range steps {
		calls := h.calls[s.key]
		if len(calls) == 0 || calls[len(calls)-1].called != called {
			calls = append(calls, keyCall{caller: caller, called: called, returned: returned})
			h.calls[s.key] = calls
		}
		call := &calls[len(calls)-1]
		call.steps, call.results = append(call.steps, s), append(call.results, results[i])
	}
}

// note records a fault, for whoever reads a saved history.
func (h *history) note(format string, args ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.faults = append(h.faults, fmt.Sprintf("%v: ", time.Since(h.start))+fmt.Sprintf(format, args...))
}

// An event is an op as the checker sees it.
type event struct {
	step   *step
	result *redisbatch.Result
	call   int  // an index into the key's calls
	after  byte // how many ops of that call come before it
}

// A knowledge is what can be known of a key after some events.
type knowledge struct {
	cells []cell // more than one after an Unknown op, which may not have run
	done  []byte // by call, how many of its ops have had their turn
}

func (k knowledge) next(e event) (next knowledge, possible bool) {
	if k.done[e.call] < e.after {
		return k, false
	}
	unknown := e.result.Status == redisbatch.Unknown
	if unknown {
		next.cells = slices.Clone(k.cells)
	}
	for _, before := range k.cells {
		if unknown || before.explains(*e.step, *e.result) {
			if after, _ := before.apply(*e.step); !slices.Contains(next.cells, after) {
				next.cells = append(next.cells, after)
			}
		}
	}
	next.done = slices.Clone(k.done)
	next.done[e.call]++
	return next, len(next.cells) > 0
}

func checkKey(calls []keyCall) porcupine.CheckResult {
	var ops []porcupine.Operation
	for n, call := range calls {
		var count, throughLastWrite byte
		for i := range call.steps {
			e := event{step: &call.steps[i], result: &call.results[i], call: n, after: throughLastWrite}
			if e.result.Status == redisbatch.Failed {
				continue // it has not happened, and the other ops must agree
			}
			if !e.step.onlyReads() { // reads may overtake one another
				e.after, throughLastWrite = count, count+1
			}
			count++
			op := porcupine.Operation{Input: e, Call: call.called.tick, Return: call.returned.tick}
			if e.result.Status == redisbatch.Unknown {
				op.Return = math.MaxInt64 // it may run after its call has returned
			}
			ops = append(ops, op)
		}
	}
	return porcupine.CheckOperationsTimeout(porcupine.Model{
		Init: func() any { return knowledge{cells: []cell{{}}, done: make([]byte, len(calls))} },
		Step: func(state, input, _ any) (bool, any) {
			next, possible := state.(knowledge).next(input.(event))
			return possible, next
		},
		// The checker compares only states that follow the same events.
		Equal: func(a, b any) bool { return slices.Equal(a.(knowledge).cells, b.(knowledge).cells) },
	}, ops, patiently)
}

// check returns the keys whose history is wrong, and those that are too hard to
// check. Its time limit needs the real clock.
func (h *history) check() (wrong, tooHard []string) {
	for _, key := range slices.Sorted(maps.Keys(h.calls)) {
		switch checkKey(h.calls[key]) {
		case porcupine.Illegal:
			wrong = append(wrong, key)
		case porcupine.Unknown:
			tooHard = append(tooHard, key)
		}
	}
	return wrong, tooHard
}

// save writes the faults, and the calls on keys, to a new file in dir. A seed
// repeats the batches but not the scheduling, so this is the only full evidence.
func (h *history) save(dir string, keys []string) (path string, err error) {
	var text strings.Builder
	fmt.Fprintf(&text, "faults:\n%s\n", strings.Join(h.faults, "\n"))
	for _, key := range keys {
		text.WriteString(h.describe(key))
	}
	file, err := os.CreateTemp(dir, "redisbatch-history-*.txt")
	if err != nil {
		return "", err
	}
	defer file.Close()
	_, err = file.WriteString(text.String())
	return file.Name(), err
}

func (h *history) describe(key string) string {
	var text strings.Builder
	fmt.Fprintf(&text, "\nkey %s:\n", key)
	for _, call := range h.calls[key] {
		fmt.Fprintf(&text, "caller %d, %v to %v (ticks %d to %d)\n", call.caller, call.called.time, call.returned.time, call.called.tick, call.returned.tick)
		for i, s := range call.steps {
			fmt.Fprintf(&text, "  %s\n", describe(s, call.results[i]))
		}
	}
	return text.String()
}

func describe(s step, result redisbatch.Result) string {
	text := fmt.Sprintf("%s(old %s, value %s, TTL %v) = %v", s.name, s.old, s.value, s.ttl, result.Status)
	if result.Err != nil {
		text += fmt.Sprintf(" (%v)", result.Err)
	} else {
		text += fmt.Sprintf(" %q %s TTL %v", result.Value, show(result.Reply), result.TTL)
	}
	for i, part := range s.parts {
		answer := redisbatch.Result{Status: result.Status}
		if parts := result.Parts(); i < len(parts) {
			answer = parts[i]
		}
		text += "\n\t" + describe(part, answer)
	}
	return text
}

func TestTheHistoryCheckerKnowsRightFromWrong(t *testing.T) {
	type op struct {
		name, value string
		status      redisbatch.Status
	}
	put := func(value string, status redisbatch.Status) op { return op{"Put", value, status} }
	got := func(value string) op { return op{"Get", value, redisbatch.OK} }
	const ok, unknown, failed = redisbatch.OK, redisbatch.Unknown, redisbatch.Failed
	for name, c := range map[string]struct {
		calls [][]op // one after another
		right bool
	}{
		"in order":                            {[][]op{{put("1", ok), got("1"), put("2", ok)}, {got("2")}}, true},
		"writes of a call swapped":            {[][]op{{put("1", ok), put("2", ok)}, {got("1")}}, false},
		"a read ahead of its write":           {[][]op{{put("1", ok)}, {put("2", ok), got("1")}}, false},
		"a read behind a later write":         {[][]op{{put("1", ok)}, {got("2"), put("2", ok)}}, false},
		"a Failed write ran":                  {[][]op{{put("1", ok)}, {put("2", failed)}, {got("2")}}, false},
		"an Unknown write never ran":          {[][]op{{put("1", ok)}, {put("2", unknown)}, {got("1")}}, true},
		"an Unknown write ran late":           {[][]op{{put("1", unknown)}, {put("2", ok)}, {got("2")}, {got("1")}}, true},
		"an Unknown write ran twice":          {[][]op{{put("1", unknown)}, {got("1")}, {put("2", ok)}, {got("1")}}, false},
		"Unknown writes of a call swapped":    {[][]op{{put("1", unknown), put("2", unknown)}, {got("2")}, {got("1")}}, false},
		"an Unknown write behind a later one": {[][]op{{put("1", unknown), put("2", ok)}, {got("1")}}, false},
	} {
		h := newHistory()
		for _, call := range c.calls {
			var steps []step
			var results []redisbatch.Result
			for _, o := range call {
				result := redisbatch.Result{Status: o.status}
				if o.name == "Get" {
					result.Value = []byte(o.value)
				}
				steps, results = append(steps, step{name: o.name, key: "key", value: []byte(o.value)}), append(results, result)
			}
			h.add(0, h.now(), steps, results)
		}
		wrong, tooHard := h.check()
		require.Empty(t, tooHard)
		assert.Equal(t, c.right, len(wrong) == 0, name)
	}
}
