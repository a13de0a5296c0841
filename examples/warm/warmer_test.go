package main

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func newWarmer(t *testing.T, rdb *redis.ClusterClient, out io.Writer) *warmer {
	client, err := redisbatch.Open(rdb.Options(), &redisbatch.Options{MaxAttempts: 1})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return &warmer{client: client, out: out, ttl: time.Hour, backoff: time.Millisecond}
}

func TestEveryLineIsStoredAlthoughAConnectionIsCut(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		var faults faultnet.Dialer
		// More than all the handshakes and less than any pipeline, so the cut hits a put.
		faults.CutAfterWrite(cluster.Addrs()[0], 10_000)
		rdb := rig.Client(t, cluster.Addrs(), func(o *redis.ClusterOptions) { o.Dialer = faults.Dial })
		w := newWarmer(t, rdb, io.Discard)
		in, err := open("", 25_000)
		require.NoError(t, err)

		require.NoError(t, w.warm(t.Context(), in))
		assert.Equal(t, 25_000, w.stored)
		assert.Positive(t, w.resent)
		assert.EqualValues(t, 25_000, rdb.DBSize(t.Context()).Val())
	})
}

func TestWhatCanNeverSucceedIsNamedAndNotResent(t *testing.T) {
	var out strings.Builder
	rdb := rig.Client(t, clustertest.Run(t, 3).Addrs())
	w := newWarmer(t, rdb, &out)
	err := w.warm(t.Context(), strings.NewReader("a\t1\r\nno tab\na\t2\n"+strings.Repeat("x", maxLine+1)))
	assert.ErrorContains(t, err, "stopped at line 4")
	assert.Contains(t, out.String(), "line 2: no tab")
	assert.Equal(t, "2", rdb.Get(t.Context(), "a").Val())

	w.ttl = -1
	require.Error(t, w.warm(t.Context(), strings.NewReader("a\t3")))
	assert.Contains(t, out.String(), "line 1: redisbatch: invalid item")
	assert.Zero(t, w.resent)
}

func TestALastingOutageSaysWhereToResume(t *testing.T) {
	cluster := clustertest.Run(t, 3)
	w := newWarmer(t, rig.Client(t, cluster.Addrs(), func(o *redis.ClusterOptions) { o.DialerRetries = 1 }), io.Discard)
	require.NoError(t, cluster.Stop(cluster.NodeOf("a")))
	assert.ErrorContains(t, w.warm(t.Context(), strings.NewReader("b\t1\na\t2\n")), "resume from line 2")
	assert.Equal(t, [2]int{1, maxSends - 1}, [2]int{w.stored, w.resent})
}

func TestAFileIsTakenAsEditorsSaveIt(t *testing.T) {
	for name, file := range map[string]string{
		"blank lines":   "\na\té\n\n \t\nb\t2\n\n",
		"CRLF":          "a\té\r\n\r\nb\t2\r\n",
		"no last LF":    "a\té\nb\t2",
		"UTF-8, marked": "\xef\xbb\xbfa\té\nb\t2\n",
		"UTF-16LE":      "\xff\xfea\x00\t\x00\xe9\x00\r\x00\n\x00b\x00\t\x002\x00",
		"UTF-16BE":      "\xfe\xff\x00a\x00\t\x00\xe9\x00\n\x00b\x00\t\x002",
	} {
		t.Run(name, func(t *testing.T) {
			rdb := rig.Client(t, clustertest.Run(t, 3).Addrs())
			require.NoError(t, newWarmer(t, rdb, io.Discard).warm(t.Context(), strings.NewReader(file)))
			assert.Equal(t, "é", rdb.Get(t.Context(), "a").Val())
			assert.Equal(t, "2", rdb.Get(t.Context(), "b").Val())
			assert.EqualValues(t, 2, rdb.DBSize(t.Context()).Val())
		})
	}
}

func TestALineThatWouldBeMisreadIsRejected(t *testing.T) {
	var out strings.Builder
	w := newWarmer(t, rig.Client(t, clustertest.Run(t, 3).Addrs()), &out)
	require.Error(t, w.warm(t.Context(), strings.NewReader("\n\tvalue\na\t1\rb\t2\r")))
	assert.Contains(t, out.String(), "line 2: no key")
	assert.Contains(t, out.String(), "line 3: a carriage return")
	assert.Zero(t, w.stored)
}
