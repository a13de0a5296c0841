package behaviour

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// allErrors returns the text of every error that a call has shown its caller and its hooks.
func allErrors(results []redisbatch.Result, err error, log *exchangeLog) string {
	text := fmt.Sprint(err)
	for _, result := range results {
		text += fmt.Sprintln(result.Err, result.Reply.Err(), allErrors(result.Parts(), nil, log))
	}
	for _, exchange := range log.take() {
		text += fmt.Sprintln(exchange.Err)
	}
	return text
}

func TestAServerThatRepeatsTheRequestInItsErrorsRevealsNothing(t *testing.T) {
	plum, pear := []byte("plum"), []byte("a pear\r\nthat is ripe")
	ops := []redisbatch.Op{
		redisbatch.Get("{kiwi}1"), redisbatch.Get("{kiwi}tangerine"), redisbatch.Put("{kiwi}2", plum, 0), redisbatch.Put("{kiwi}3", pear, 0),
		redisbatch.PutIfEqual("kiwi", plum, pear, time.Hour), redisbatch.DeleteIfEqual("kiwi", pear), redisbatch.GetWithTTL("tangerine"),
		redisbatch.Increment("kiwi:4", 98765, 0), redisbatch.Command("HSET", "kiwi:5", map[string]any{"tangerine": 98765}),
		redisbatch.Eval("return 1", []string{"{kiwi}6", "{kiwi}tangerine2"}, plum),
		redisbatch.Atomic(redisbatch.Script("return 1", "kiwi:7", pear), redisbatch.Command("SADD", "kiwi:7", "tangerine")),
	}
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		for _, format := range []string{"-ERR no luck with %s\r\n", "-LOADING %s\r\n", "-%s\r\n", "*2\r\n+a\r\n-ERR no luck with %s\r\n"} {
			server := startScripted(t, func(args []string) string {
				if args[0] == "mget" && format[0] == '*' {
					return misses(args)
				}
				return fmt.Sprintf(format, strings.NewReplacer("\r", " ", "\n", " ").Replace(strings.ToUpper(strings.Join(args, ","))))
			})
			var log exchangeLog
			f := newSingleFixture(t, way, server.addr, &redisbatch.Options{MaxAttempts: 2, Hooks: log.hooks()})
			results, err := f.Do(t.Context(), ops)
			text := allErrors(results, err, &log)
			results, err = f.Do(t.Context(), ops[8:10]) // in the last format, only these get as far as their replies
			text = strings.ToLower(text + allErrors(results, err, &log))
			assert.Contains(t, text, "***", format)
			for _, secret := range []string{"kiwi", "tangerine", "plum", "pear", "ripe", "98765"} {
				assert.NotContains(t, text, secret, format)
			}
		}
	})
}

func TestARealServersErrorsRevealNothingAndStillHelp(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var log exchangeLog
		f := newFixture(t, way, rig.SharedReal(t), &redisbatch.Options{Hooks: log.hooks()})
		f.do(redisbatch.Command("GEOADD", "kiwi:places", 13.4, 52.5, "a"), redisbatch.Put("kiwi:stored", []byte("plum"), 0))
		for range 3 { // the node first gets the source, and later the digest
			for _, c := range []struct {
				op   redisbatch.Op
				want string
			}{
				{redisbatch.Command("GEOSEARCH", "kiwi:places", "FROMMEMBER", "tangerine", "BYRADIUS", 1, "km"), "ERR "},
				{redisbatch.Command("HSETEX", "kiwi", "tangerine", "FIELDS", 1, "a", "plum"), "ERR "},
				{redisbatch.Command("GEOADD", "kiwi", 198.765, 52.5, "a"), "invalid longitude,latitude pair"},
				{redisbatch.Command("NOSUCH", "kiwi", strings.Repeat("tangerine", 30)), "unknown command"},
				{redisbatch.Script("error('no stock of '..ARGV[1]..' in '..KEYS[1])", "kiwi", "tangerine"), "user_script:1: no stock of *** in ***"},
				{redisbatch.Script(`error("it holds '"..redis.call('get', KEYS[1]).."'")`, "kiwi:stored"), "it holds '***'"},
				{redisbatch.Script(`return {err='HOLDS '..redis.call('get', KEYS[1])..' already'}`, "kiwi:stored"), "HOLDS *** already"},
				{redisbatch.Script(`return {{err=string.upper(redis.call('get', KEYS[1]))}}`, "kiwi:stored"), "***"},
				{redisbatch.Script(`return redis.call('hget', KEYS[1], 'f')`, "kiwi:stored"), "WRONGTYPE Operation against a key holding the wrong kind of value"},
				{redisbatch.Script("return {1, redis.error_reply('SOLDOUT '..ARGV[1])}", "kiwi", "plum"), "SOLDOUT ***"},
				{redisbatch.Atomic(redisbatch.Script("return {{err='GONE '..KEYS[1]}}", "kiwi"), redisbatch.Script("error(ARGV[1])", "kiwi", "plum")), "GONE ***"},
				{redisbatch.Script("local order\nreturn order.price", "kiwi", 1, 2, "a", "value"), "user_script:2: attempt to index local 'order' (a nil value)"},
				{redisbatch.Script("\n\nreturn 1 +", "kiwi"), "ERR Error compiling script"},
			} {
				results, err := f.Do(t.Context(), []redisbatch.Op{c.op})
				text := allErrors(results, err, &log)
				assert.Contains(t, text, c.want)
				for _, secret := range []string{"kiwi", "tangerine", "plum", "PLUM", "198.7"} {
					assert.NotContains(t, text, secret)
				}
			}
		}
	})
}

func TestOnlyAnUnknownWriteThatMayRunTwiceIsRetryable(t *testing.T) {
	harmless := []redisbatch.Op{
		redisbatch.Put("a", nil, 0), redisbatch.PutIfPresent("b", nil, 0), redisbatch.Delete("c"), redisbatch.Expire("d", time.Hour),
		redisbatch.GetAndExpire("e", time.Hour),
	}
	harmful := []redisbatch.Op{
		redisbatch.Increment("f", 1, 0), redisbatch.Increment("g", 1, time.Hour), redisbatch.PutIfAbsent("h", nil, 0), redisbatch.PutIfEqual("i", nil, nil, 0),
		redisbatch.DeleteIfEqual("j", nil), redisbatch.Command("LPOP", "k"), redisbatch.Script("return 1", "l"), redisbatch.Atomic(redisbatch.Increment("m", 1, 0)),
	}
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		for _, reply := range []string{hangUp, "-ERR Connection timed out\r\n", "" /* until the deadline */} {
			var allowed atomic.Bool
			f := newSingleFixture(t, way, startScripted(t, func(args []string) string {
				if allowed.Load() {
					return reply
				}
				return map[string]string{"multi": "+OK\r\n", "exec": "*0\r\n", "get": "+QUEUED\r\n"}[args[0]]
			}).addr, nil)
			f.DoOne(t.Context(), redisbatch.Atomic(redisbatch.Get("k"))) // The Client learns that MULTI is allowed.
			allowed.Store(true)
			results, err := f.Do(within(t, deadline), append(harmful[:len(harmful):len(harmful)], harmless...))
			requireAll(t, redisbatch.Unknown, results)
			for i, result := range results {
				assert.Equal(t, i >= len(harmful), redisbatch.Retryable(result.Err), "op %d: %v", i, result.Err)
				assert.IsType(t, &redisbatch.NodeError{}, result.Err)
				for _, part := range result.Parts() {
					assert.False(t, redisbatch.Retryable(part.Err), part.Err)
				}
			}
			assert.True(t, redisbatch.Retryable(err), "some of its items are")
		}

		f := newSingleFixture(t, way, startScripted(t, always("-LOADING Redis is loading\r\n")).addr, nil)
		results, _ := f.Do(t.Context(), harmful)
		requireAll(t, redisbatch.Failed, results)
		for _, result := range results {
			assert.True(t, redisbatch.Retryable(result.Err), result.Err)
		}
	})
}

func TestREDIRECTIsTakenAsREADONLY(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		for _, op := range []redisbatch.Op{redisbatch.Increment("key", 1, 0), redisbatch.Script("return 1", "key")} {
			server := startScripted(t, always("-REDIRECT 10.0.0.1:6379\r\n"))
			f := newSingleFixture(t, way, server.addr, &redisbatch.Options{MaxAttempts: 3})
			results, err := f.Do(t.Context(), []redisbatch.Op{op})
			requireAll(t, redisbatch.Failed, results)
			assert.True(t, redisbatch.Retryable(err), err)
			assert.True(t, redis.IsReadOnlyError(err), err)
			require.GreaterOrEqual(t, server.pipelines.Load(), int32(3), "it is tried again")
		}
	})
}
