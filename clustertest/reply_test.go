package clustertest_test

import (
	"io"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// exact returns the reply to a command as it was sent, with spaces for line ends.
func (w *wire) exact(command string) string {
	w.t.Helper()
	w.send(command)
	var reply []string
	for left := 1; left > 0; left-- {
		line, err := w.r.ReadString('\n')
		require.NoError(w.t, err)
		line = strings.TrimSpace(line)
		reply = append(reply, line)
		switch n, _ := strconv.Atoi(line[1:]); {
		case n < 0:
		case line[0] == '$':
			text := make([]byte, n+2)
			_, err := io.ReadFull(w.r, text)
			require.NoError(w.t, err)
			reply = append(reply, string(text[:n]))
		case line[0] == '%':
			left += 2 * n
		case line[0] == '*', line[0] == '~':
			left += n
		}
	}
	return strings.Join(reply, " ")
}

func TestRepliesHaveTheShapesOfARealServer(t *testing.T) {
	setup := []string{
		"UNLINK {b}z {b}one {b}h {b}s {b}l {b}x", "ZADD {b}z 1.5 m 2 n", "ZADD {b}one 3 o", "HSET {b}h f v", "SADD {b}s m",
		"RPUSH {b}l e", "XADD {b}x 1-1 f v", "XGROUP CREATE {b}x g 0",
	}
	commands := []string{
		"ZRANGE {b}z 0 -1", "ZRANGE {b}z 0 -1 withscores", "ZRANGE {b}none 0 -1 WITHSCORES", "ZREVRANGE {b}z 0 -1 WITHSCORES",
		"ZRANGEBYSCORE {b}z 0 9 WITHSCORES LIMIT 0 1", "ZREVRANGEBYSCORE {b}z 9 0 WITHSCORES", "ZRANDMEMBER {b}one 1 WITHSCORES",
		"ZRANDMEMBER {b}one", "ZRANDMEMBER {b}none", "ZRANDMEMBER {b}none 1", "ZUNION 2 {b}z {b}one WITHSCORES", "ZINTER 1 {b}z WITHSCORES",
		"ZPOPMIN {b}z", "ZPOPMAX {b}z 2", "ZPOPMIN {b}none", "BZPOPMIN {b}z 1", "BZPOPMAX {b}none 0.01", "ZMPOP 1 {b}z MIN COUNT 2",
		"ZMPOP 1 {b}none MIN", "BZMPOP 1 1 {b}z MAX", "ZSCORE {b}z m", "ZMSCORE {b}z m x", "ZINCRBY {b}z 1 m", "ZADD {b}z INCR 1 m",
		"ZRANK {b}z n", "ZRANK {b}z x", "ZRANK {b}z n WITHSCORE", "ZRANK {b}z x WITHSCORE", "ZSCAN {b}one 0",
		"HGETALL {b}h", "HGETALL {b}none", "HMGET {b}h f x", "HKEYS {b}h", "HVALS {b}h", "HRANDFIELD {b}h 1 WITHVALUES", "HRANDFIELD {b}h 1",
		"HRANDFIELD {b}none", "HINCRBYFLOAT {b}h n 1.5", "HSCAN {b}h 0", "INCRBYFLOAT {b}float 0",
		"SMEMBERS {b}s", "SMEMBERS {b}none", "SPOP {b}s", "SPOP {b}s 1", "SPOP {b}none 1", "SRANDMEMBER {b}s 1", "SINTER {b}s", "SUNION {b}s",
		"SDIFF {b}s", "SMISMEMBER {b}s m x", "LPOP {b}l 1", "LPOP {b}none 1", "LPOP {b}none", "LMPOP 1 {b}none LEFT", "LPOS {b}l x",
		"BLPOP {b}none 0.01", "XRANGE {b}x - +", "XREAD STREAMS {b}x 0", "XREAD STREAMS {b}x 2", "XREADGROUP GROUP g c STREAMS {b}x >",
		"XPENDING {b}x g", "TYPE {b}z",
	}
	fake, server := clustertest.Run(t, 3), rig.SharedReal(t)
	if strings.Contains(dial(t, server, source).do("INFO server"), "redis_version:6.") {
		t.Skip("the shapes are those of Redis 7 and later")
	}
	for _, protocol := range []string{"2", "3"} {
		replies := func(c rig.Cluster) func(command string) (alone, inTransaction string) {
			w := dial(t, c, source)
			w.do("HELLO " + protocol)
			prepare := func() {
				for _, command := range setup {
					w.do(command)
				}
			}
			return func(command string) (alone, inTransaction string) {
				prepare()
				alone = w.exact(command)
				prepare()
				w.do("MULTI")
				w.do(command)
				return alone, w.exact("EXEC")
			}
		}
		fromFake, fromServer := replies(fake), replies(server)
		for _, command := range commands {
			want, wantInTransaction := fromServer(command)
			if strings.HasPrefix(want, "-ERR") {
				t.Logf("the server is too old for %s: %s", command, want)
				continue
			}
			got, gotInTransaction := fromFake(command)
			assert.Equal(t, want, got, "RESP%s: %s", protocol, command)
			assert.Equal(t, wantInTransaction, gotInTransaction, "RESP%s, in MULTI: %s", protocol, command)
		}
	}
}
