package behaviour

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func openURL(t *testing.T, url string, opts *redisbatch.Options) *fixture {
	t.Helper()
	client, err := redisbatch.OpenURL(url, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return fixtureOf(t, rig.Open, rig.Batch{Client: client})
}

func openUniversal(t *testing.T, o *redis.UniversalOptions, opts *redisbatch.Options) *fixture {
	t.Helper()
	o.Protocol = rig.Protocol()
	client, err := redisbatch.OpenUniversal(o, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return fixtureOf(t, rig.Open, rig.Batch{Client: client})
}

// requireOnlyDatabase3 writes, reads and scans through f, and expects the server to
// have those keys in database 3 and none elsewhere. It leaves the server empty.
func requireOnlyDatabase3(f *fixture, server *redis.Client) {
	f.t.Helper()
	ctx, keys := f.t.Context(), keysOf("key:", 50)
	_, err := f.PutMany(ctx, itemsOf(keys, 0))
	require.NoError(f.t, err)
	f.requireHits(keys...)
	requireScanned(f.t, keys, scanAll(f, redisbatch.ScanOptions{}, nil))
	databases := server.InfoMap(ctx, "keyspace").Val()["Keyspace"]
	assert.Len(f.t, databases, 1)
	assert.Contains(f.t, databases["db3"], "keys=50,")
	require.NoError(f.t, server.FlushAll(ctx).Err())
}

func TestASingleServerIsReachedInTheDatabaseThatWasAskedFor(t *testing.T) {
	t.Parallel()
	rig.RequireServer(t)
	dir, err := os.MkdirTemp("", "") // t.TempDir is too long for a socket's path
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket := filepath.Join(dir, "redis.sock")
	server, err := realcluster.StartStandalone("--unixsocket", socket)
	require.NoError(t, err)
	t.Cleanup(server.Close)
	admin := server.Admin()
	require.NoError(t, admin.ACLSetUser(t.Context(), "app", "on", ">p@ss/word", "~*", "+@all").Err())
	require.NoError(t, admin.ACLSetUser(t.Context(), "limited", "on", ">tangerine", "~*", "+@all", "-select").Err())

	for _, url := range []string{
		"redis://" + server.Addr() + "/3", " REDIS://app:p%40ss%2Fword@" + server.Addr() + "/?db=3\n", "unix://" + socket + "?db=3",
	} {
		requireOnlyDatabase3(openURL(t, url, nil), admin)
	}
	for _, addr := range []string{server.Addr(), socket} {
		requireOnlyDatabase3(openUniversal(t, &redis.UniversalOptions{Addrs: []string{addr}, DB: 3}, nil), admin)
	}

	for url, cause := range map[string]string{
		"redis://" + server.Addr() + "/99":                  "out of range",
		"redis://limited:tangerine@" + server.Addr() + "/3": "NOPERM",
		"redis://app:tangerine@" + server.Addr() + "/3":     "WRONGPASS",
	} {
		results, err := openURL(t, url, nil).PutMany(t.Context(), itemsOf([]string{"key"}, 0))
		requireAll(t, redisbatch.Failed, results)
		assert.ErrorContains(t, err, cause)
		assert.NotContains(t, err.Error(), "tangerine")
		assert.False(t, redisbatch.Retryable(err), err)
	}
	assert.Empty(t, admin.InfoMap(t.Context(), "keyspace").Val()["Keyspace"])
}

func TestAClusterIsFoundFromAURLAndRefusesADatabaseThatItLacks(t *testing.T) {
	cluster := rig.SharedReal(t)
	addrs, keys := cluster.Addrs(), keysOf("key:", 50)
	for _, f := range []*fixture{
		openURL(t, "redis://"+addrs[0]+"/3", nil),
		openURL(t, "redis://"+strings.Join(addrs, ",")+"?db=3", nil),
		openUniversal(t, &redis.UniversalOptions{Addrs: addrs, DB: 3}, nil),
	} {
		results, err := f.PutMany(t.Context(), itemsOf(keys, 0))
		requireAll(t, redisbatch.Failed, results)
		assert.Regexp(t, "SELECT is not allowed|DB index is out of range", err.Error())
		assert.False(t, redisbatch.Retryable(err), err)
	}
	assert.Zero(t, rig.Client(t, addrs).DBSize(t.Context()).Val())

	for _, f := range []*fixture{
		openURL(t, "redis://"+addrs[0]+"/0", nil),
		openURL(t, "redis://"+strings.Join(addrs, ","), nil),
		openUniversal(t, &redis.UniversalOptions{Addrs: addrs[:1]}, nil),
	} {
		f.store(keys...)
		f.requireHits(keys...)
	}
}

func TestAnAddressWithoutAPortIsDialledAtTheDefault(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		dialled := make(chan string, 100)
		f := openUniversal(t, &redis.UniversalOptions{
			Addrs: []string{" cache.invalid\n"},
			Dialer: func(_ context.Context, _, addr string) (net.Conn, error) {
				dialled <- addr
				return nil, syscall.ECONNREFUSED
			},
		}, nil)
		assert.Empty(t, dialled, "opening does no I/O")
		_, err := f.GetMany(t.Context(), []string{"key"})
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
		assert.Equal(t, "cache.invalid:6379", <-dialled)
	})
}

func TestAURLGivenAsAnAddressIsRefusedWithAdvice(t *testing.T) {
	addrs := []string{"redis://app:tangerine@host:6379"}
	_, openErr := redisbatch.Open(&redis.ClusterOptions{Addrs: addrs}, nil)
	_, universalErr := redisbatch.OpenUniversal(&redis.UniversalOptions{Addrs: addrs}, nil)
	for _, err := range []error{openErr, universalErr} {
		require.ErrorContains(t, err, "OpenURL")
		assert.NotContains(t, err.Error(), "tangerine")
	}
	_, err := redisbatch.OpenUniversal(nil, nil)
	assert.ErrorContains(t, err, "nil")
}
