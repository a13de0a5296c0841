package behaviour

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestServerErrorsHoldNoKeyOrValue(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		for reply, want := range map[string]string{
			"ERR unknown command 'unlink', with args beginning with: 'secret' ":  "ERR unknown command 'unlink', with args beginning with: '***' ",
			"ERR unknown command `unlink`, with args beginning with: `secret`, ": "ERR unknown command `unlink`, with args beginning with: `***`, ",
			"NOPERM User app has no permissions to run the 'eval' command":       "NOPERM User app has no permissions to run the 'eval' command",
			"NOPERM User app has no permissions to access the 'secret' key":      "NOPERM User app has no permissions to access the '***' key",
			"NOPERM no access to 'run the 'secret'' key":                         "NOPERM no access to '***'' key",
			"ERR Unsupported option secret":                                      "ERR Unsupported option ***",
			"ERR member SECRET does not exist":                                   "ERR member *** does not exist",
			"READONLY You can't write against a read only replica.":              "READONLY You can't write against a read only replica.",
		} {
			f := newSingleFixture(t, way, startScripted(t, always("-"+reply+"\r\n")).addr, &redisbatch.Options{MaxAttempts: 1})
			results, err := f.GetMany(t.Context(), []string{"secret"})
			var reported redis.Error
			require.ErrorAs(t, results[0].Err, &reported)
			assert.EqualError(t, reported, want)
			assert.NotContains(t, err.Error(), "secret")
		}
	})
}

func TestABatchErrorKeepsOneCauseOfEachKind(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		replies := map[string]string{} // by key
		server := startScripted(t, func(args []string) string { return "-" + replies[args[1]] + "\r\n" })
		f := newSingleFixture(t, way, server.addr, &redisbatch.Options{MaxAttempts: 1})
		refuse := func(texts ...string) *redisbatch.BatchError {
			ops := []redisbatch.Op{{}}
			for i, key := range keysOf("key:", len(texts)) {
				replies[key] = texts[i]
				ops = append(ops, redisbatch.PutIfAbsent(key, nil, 0))
			}
			_, err := f.Do(t.Context(), ops)
			var batchErr *redisbatch.BatchError
			require.ErrorAs(t, err, &batchErr)
			return batchErr
		}

		err := refuse(slices.Concat(keysOf("NOPERM ", 100), keysOf("OOM ", 100))...)
		assert.ErrorIs(t, err, redisbatch.ErrInvalid)
		assert.EqualError(t, err, "redisbatch: of 201 items, 201 failed and 0 unknown: "+
			"invalid item: the zero Op; node "+server.addr+": NOPERM ***; node "+server.addr+": OOM ***")
		assert.True(t, redisbatch.Retryable(err), "one of its causes is")
		assert.False(t, redisbatch.Retryable(refuse("NOPERM no")))
		assert.Len(t, refuse(strings.Split("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "")...).Unwrap(), 16)
	})
}

func TestTheSameFailureOnSeveralNodesIsOneCause(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		cluster := rig.Fake(t, 3)
		f := newFixture(t, way, cluster, &redisbatch.Options{RetryBackoff: time.Millisecond}, noDialRetries)
		keys := keysOf("key:", 100)
		f.store(keys...)
		require.NoError(t, errors.Join(cluster.Stop(0), cluster.Stop(1)))

		_, err := f.GetMany(t.Context(), keys)
		var batchErr *redisbatch.BatchError
		require.ErrorAs(t, err, &batchErr)
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
		assert.Len(t, batchErr.Unwrap(), 1)
	})
}
