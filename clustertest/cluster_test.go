package clustertest_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// These tests cover what the in-process cluster does and real servers do not.

func TestStartRefusesAnImpossibleSize(t *testing.T) {
	for _, primaries := range []int{-1, 0, 16385} {
		_, err := clustertest.Start(primaries)
		assert.ErrorContains(t, err, "want 1 to 16384")
	}
}

func TestCloseLeavesNoGoroutineWhateverClientsAreDoing(t *testing.T) {
	others := goleak.IgnoreCurrent()
	c := clustertest.Run(t, 3)
	dial(t, c, 2).expect("SUBSCRIBE news", "[subscribe news :1]")
	blocked, frozen, delayed := dial(t, c, 2), dial(t, c, 0), dial(t, c, 1)
	require.NoError(t, c.Freeze(0))
	require.NoError(t, c.Delay(1, time.Hour))
	blocked.send("BLPOP a 0")
	frozen.send("PING")
	delayed.send("PING")
	delayed.expectSilence()

	c.Close()
	goleak.VerifyNone(t, others)
	assert.ErrorContains(t, c.Restart(0), "closed")
}

func TestARestartedNodeKeepsItsKeysAndDropsWhatItHadNotRun(t *testing.T) {
	c := clustertest.Run(t, 3)
	w := dial(t, c, source)
	w.expect("SET b kept", "+OK")
	require.NoError(t, c.Freeze(source))
	w.send("SET b dropped")
	w.expectSilence()
	require.NoError(t, c.Stop(source))
	require.NoError(t, c.Restart(source))
	dial(t, c, source).expect("GET b", "kept")
}

func TestDelayIsPaidOnceForAPipeline(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		const delay, commands = 100 * time.Millisecond, 200
		c := rig.Fake(t, 1)
		w := dial(t, c, 0)
		assert.ErrorContains(t, c.Delay(0, -1), "negative")
		require.NoError(t, c.Delay(0, delay))

		start := time.Now()
		w.send(slices.Repeat([]string{"PING"}, commands)...)
		for range commands {
			require.Equal(t, "+PONG", w.reply())
		}
		assert.Equal(t, delay, time.Since(start))
	})
}

func TestRepliesFlowWhileAPipelineRuns(t *testing.T) {
	const commands = 500
	c := clustertest.Run(t, 1)
	w := dial(t, c, 0)
	w.send(slices.Repeat([]string{"EVAL for\ti=1,200000\tdo\tend\treturn\t1 0"}, commands)...)
	require.Equal(t, ":1", w.reply())
	assert.Less(t, c.CommandCount(0, "eval"), commands)
}

func TestMalformedInputIsAnsweredWithAnError(t *testing.T) {
	c := clustertest.Run(t, 1)
	for _, command := range []string{"GET", "MSET", "EVAL x", "EVAL x 9 k", "EVAL x -1", "BLPOP", "XREAD BLOCK", "CLUSTER", "SCRIPT", "NOSUCH k"} {
		assert.Regexp(t, "^-ERR", dial(t, c, 0).do(command), command)
	}
	for _, input := range []string{"\n", "*0\r\n", "*1\r\n$-5\r\n", "*1\r\n$536870913\r\n"} {
		w := dial(t, c, 0)
		_, err := w.conn.Write([]byte(input))
		require.NoError(t, err)
		assert.Regexp(t, "^-ERR Protocol error", w.reply())
	}
}

type logRecorder struct {
	mu    sync.Mutex
	lines []string
}

func (l *logRecorder) Printf(_ context.Context, format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, fmt.Sprintf(format, args...))
}

func TestADefaultClientHasNothingToLog(t *testing.T) {
	var log logRecorder
	redis.SetLogger(&log)
	defer logging.Disable()
	c := clustertest.Run(t, 3)
	for _, protocol := range []int{2, 3} {
		rdb := rig.Client(t, c.Addrs(), func(o *redis.ClusterOptions) { o.Protocol = protocol })
		require.NoError(t, rdb.Set(t.Context(), "a", "v", 0).Err())
		_, err := rdb.TxPipelined(t.Context(), func(p redis.Pipeliner) error { return p.Get(t.Context(), "a").Err() })
		require.NoError(t, err)
		require.EqualValues(t, 1, rdb.DBSize(t.Context()).Val())
		require.NoError(t, rdb.Close())
	}
	log.mu.Lock()
	defer log.mu.Unlock()
	assert.Empty(t, log.lines)
}
