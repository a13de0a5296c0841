package behaviour

import (
	"bufio"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/proto"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// forwardTo returns a script that passes commands on to a server, over one
// connection, as a proxy does.
func forwardTo(t *testing.T, addr string) func(args []string) string {
	conn, err := rig.Dial(t.Context(), "tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	var mu sync.Mutex
	replies := bufio.NewReader(conn)
	return func(args []string) string {
		mu.Lock()
		defer mu.Unlock()
		if err := proto.Write(conn, args); err != nil {
			return hangUp
		}
		reply, err := proto.Read(replies)
		if err != nil {
			return hangUp
		}
		return reply
	}
}

func TestAProxysErrorLeavesAWriteUnknown(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		for _, reply := range []string{"ERR Connection timed out", "upstream failure", "finished with 1 errors", "ERR server connection close"} {
			server := miniredis.RunT(t)
			forward := forwardTo(t, server.Addr())
			f := newSingleFixture(t, way, startScripted(t, func(args []string) string {
				forward(args)
				return "-" + reply + "\r\n"
			}).addr, &redisbatch.Options{RetryBackoff: time.Millisecond})

			results, err := f.Do(t.Context(), []redisbatch.Op{
				redisbatch.Put("a", nil, 0), redisbatch.Put("b", nil, 0), redisbatch.Put("c", nil, time.Hour), redisbatch.Delete("d"), redisbatch.Increment("n", 1, 0), redisbatch.Command("INCR", "m"), redisbatch.Get("e"),
			})
			assert.ErrorContains(t, err, strings.Replace(reply, "1", "***", 1), "a number may be data")
			requireAll(t, redisbatch.Unknown, results[:6])
			requireAll(t, redisbatch.Failed, results[6:])
			assert.Equal(t, []string{"a", "b", "c", "m", "n"}, server.Keys())
			server.CheckGet(t, "n", "1")
			server.CheckGet(t, "m", "1")
		}
	})
}

func TestAnErrorThatProvesNothingRanLeavesAWriteFailed(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		for _, code := range strings.Fields("CLUSTERDOWN LOADING OOM NOPERM BUSY NOREPLICAS READONLY MISCONF MASTERDOWN") {
			server := startScripted(t, always("-"+code+" refused\r\n"))
			f := newSingleFixture(t, way, server.addr, &redisbatch.Options{RetryBackoff: time.Millisecond})
			results, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Put("a", nil, 0), redisbatch.Put("b", nil, 0), redisbatch.Delete("c"), redisbatch.Increment("n", 1, 0), redisbatch.Command("INCR", "m")})
			assert.ErrorContains(t, err, code)
			requireAll(t, redisbatch.Failed, results)
		}
	})
}

func TestAnErrorInOneElementOfAnMGETFailsThatKeyAlone(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		element := func(key string) string {
			if key == "bad" {
				return "-upstream failure\r\n"
			}
			return proto.String(string(valueOf(key)))
		}
		f := newSingleFixture(t, way, startScripted(t, func(args []string) string {
			if args[0] == "get" {
				return element(args[1])
			}
			var elements []string
			for _, key := range args[1:] {
				elements = append(elements, element(key))
			}
			return proto.Array(elements...)
		}).addr, &redisbatch.Options{MaxAttempts: 1})

		keys := []string{"a", "bad", "b", "c"}
		results, err := f.GetMany(t.Context(), keys)
		assert.ErrorContains(t, err, "upstream failure")
		requireValues(t, keys[:1], results[:1])
		requireAll(t, redisbatch.Failed, results[1:2])
		requireValues(t, keys[2:], results[2:])
	})
}

func TestOneEndpointThatRefusesSeveralSlotsGetsThemApart(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		cluster := rig.Fake(t, 1)
		f := newSingleFixture(t, way, startScripted(t, forwardTo(t, cluster.Addrs()[0])).addr, &redisbatch.Options{MaxAttempts: 1})
		keys := slices.Concat(keysOf("key:", 100), keysOf("{t}", 100))
		f.store(keys...)
		require.Positive(t, cluster.ErrorCount(0, "CROSSSLOT"))

		cluster.ResetCounts()
		f.requireHits(keys...)
		assert.Zero(t, cluster.ErrorCount(0, "CROSSSLOT"))
		assert.Equal(t, 1, cluster.CommandCount(0, "mget"), "the keys of one slot still share a command")
	})
}
