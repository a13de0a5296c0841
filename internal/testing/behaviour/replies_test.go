package behaviour

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// withoutReplies makes results comparable with literals.
func withoutReplies(results []redisbatch.Result) []redisbatch.Result {
	for i := range results {
		results[i].Reply = redisbatch.Reply{}
	}
	return results
}

func TestOnlyRepliesThatArrivedWholeCount(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		cluster := rig.Fake(t, 1)
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 1})
		long := bytes.Repeat([]byte("x"), 513)
		f.do(redisbatch.Put("a", []byte("\r\n"), 0), redisbatch.Put("{t}long", long, 0), redisbatch.Put("b", nil, 1500*time.Millisecond), redisbatch.Put("c", nil, 0), redisbatch.Put("d", nil, 0))
		ops := []redisbatch.Op{redisbatch.Get("a"), redisbatch.Get("{t}missing"), redisbatch.Get("{t}long"), redisbatch.GetWithTTL("b"), redisbatch.PutIfAbsent("c", nil, 0), redisbatch.DeleteIfEqual("d", long)}
		want := []redisbatch.Result{
			{Status: redisbatch.OK, Value: []byte("\r\n")}, {Status: redisbatch.NotFound}, {Status: redisbatch.OK, Value: long},
			{Status: redisbatch.OK, Value: []byte{}, TTL: 1500 * time.Millisecond}, {Status: redisbatch.Conflict}, {Status: redisbatch.Conflict},
		}
		lost := []redisbatch.Status{redisbatch.Failed, redisbatch.Failed, redisbatch.Failed, redisbatch.Failed, redisbatch.Unknown, redisbatch.Unknown}

		kept := map[int]bool{}
		for offset := 0; !kept[len(ops)]; offset++ {
			if offset == 40 {
				offset += 480 // most of the long value
			}
			f.net.Heal(f.addr(0))
			require.Equal(t, want, withoutReplies(f.do(ops...)))
			f.awaitIdle()
			f.net.CutAfterRead(f.addr(0), offset)
			results, _ := f.Do(t.Context(), ops)
			answered := 0
			for i, result := range withoutReplies(results) {
				if result.Status != lost[i] {
					require.Equal(t, want[i], result, "item %d, cut at %d", i, offset)
					answered++
				}
			}
			kept[answered] = true
		}
		assert.True(t, kept[len(ops)-1], "a cut in the last reply costs only its item")
	})
}

func TestAReplyThatDoesNotFitIsNoAnswer(t *testing.T) {
	cases := []struct {
		ops     []redisbatch.Op
		want    redisbatch.Status
		replies []string
	}{
		{[]redisbatch.Op{redisbatch.Get("a")}, redisbatch.Failed, []string{"+OK\r\n", ":1\r\n", "*1\r\n$0\r\n\r\n", "$x\r\n", "$-2\r\n", "$\r\n", "\n", "%1\r\n:1\r\n:1\r\n"}},
		{[]redisbatch.Op{redisbatch.Get("a"), redisbatch.Get("b")}, redisbatch.Failed, []string{"*3\r\n_\r\n_\r\n_\r\n", "_\r\n", "$1\r\nx\r\n", "*2\r\n*0\r\n*0\r\n"}},
		{[]redisbatch.Op{redisbatch.GetWithTTL("a")}, redisbatch.Failed, []string{"*1\r\n:5\r\n", "*2\r\n:5\r\n_\r\n"}},
		{[]redisbatch.Op{redisbatch.Put("a", nil, 0)}, redisbatch.Unknown, []string{"+QUEUED\r\n", ":1\r\n"}},
		{[]redisbatch.Op{redisbatch.Delete("a")}, redisbatch.Unknown, []string{":2\r\n", "_\r\n", "+OK\r\n"}},
	}
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		for _, c := range cases {
			for _, reply := range c.replies {
				runInBubble(t, fmt.Sprintf("%q", reply), func(t *testing.T) {
					f := newSingleFixture(t, way, startScripted(t, always(reply)).addr, &redisbatch.Options{MaxAttempts: 1})
					results, err := f.Do(within(t, promptly), c.ops)
					requireAll(t, c.want, results)
					assert.NotErrorIs(t, err, context.DeadlineExceeded)
				})
			}
		}
	})
}

func TestAMalformedReplyIsAnErrorQuicklyAndInLittleMemory(t *testing.T) {
	cases := map[string]struct {
		op    redisbatch.Op
		reply string
	}{
		"a number for a value":    {redisbatch.GetWithTTL("bad"), "*2\r\n:5\r\n:6\r\n"},
		"no CRLF after a string":  {redisbatch.Get("bad"), "$3\r\nabcXY"},
		"2 GiB and no body":       {redisbatch.Get("bad"), "$2147483648\r\n" + hangUp},
		"just under, and no body": {redisbatch.Get("bad"), "$2000000000\r\nabc" + hangUp},
		"a huge list and no body": {redisbatch.Command("LRANGE", "bad", 0, -1), "*2000000000\r\n:1\r\n" + hangUp},
		"lists 10,000 deep":       {redisbatch.Command("LRANGE", "bad", 0, -1), strings.Repeat("*1\r\n", 10_000) + ":1\r\n"},
	}
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		for name, c := range cases {
			runInBubble(t, name, func(t *testing.T) {
				f := newSingleFixture(t, way, startScripted(t, func(args []string) string {
					if slices.Contains(args, "bad") {
						return c.reply
					}
					return proto.String(args[len(args)-1])
				}).addr, &redisbatch.Options{RetryBackoff: time.Millisecond})
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				results, err := f.Do(within(t, promptly), []redisbatch.Op{c.op, redisbatch.Command("GET", "next")})
				runtime.ReadMemStats(&after)

				requireAll(t, redisbatch.Failed, results[:1])
				assert.NotErrorIs(t, err, context.DeadlineExceeded)
				assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(16<<20))
				if results[1].Status != redisbatch.Failed {
					assert.Equal(t, `"next"`, show(results[1].Reply))
				}
				assert.Equal(t, "later", string(f.do(redisbatch.Get("later"))[0].Value))
			})
		}
	})
}

func TestHowRepliesAreSplitChangesNoAnswer(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, clustertest.Run(t, 3), &redisbatch.Options{MaxAttempts: 1}, rig.Via(faultnet.ShortReads(7).Around(rig.Dial)))
		checkAgainstModel(t, f.Client, rig.Seed(t), "", func(int) {})
	})
}
