package behaviour

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// documentedACL is what the first release said to grant. Its ops must keep working with no more.
const documentedACL = "+get +mget +set +mset +unlink +pexpire +eval +pttl +exists +asking +cluster|slots"

// addUser makes an ACL user on three nodes, and returns the tweak that logs in as it.
func addUser(t *testing.T, cluster *realcluster.Cluster, rules string) tweak {
	t.Helper()
	for node := range 3 {
		require.NoError(t, cluster.Admin(node).ACLSetUser(t.Context(), "app", strings.Fields("on >pw "+rules)...).Err())
	}
	return func(o *redis.ClusterOptions) { o.Username, o.Password = "app", "pw" }
}

func TestAForbiddenKeyFailsAlone(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil, addUser(t, cluster, "~{t}open* "+documentedACL))
		keys := []string{"{t}open1", "{t}secret", "{t}open2"}

		puts, err := f.PutMany(t.Context(), itemsOf(keys, 0))
		require.Error(t, err)
		gets, err := f.GetMany(t.Context(), keys)
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Failed, redisbatch.OK}, statuses(puts))
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Failed, redisbatch.OK}, statuses(gets))
		assert.True(t, redis.IsPermissionError(gets[1].Err), gets[1].Err)
		assert.False(t, redisbatch.Retryable(err))
		assert.NotContains(t, err.Error(), "secret")
	})
}

func TestAForbiddenCommandIsNeverTakenForAnAnswer(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil, addUser(t, cluster, "~* "+documentedACL+" -mget -asking"))
		f.store("{t}a", "{t}b")
		f.requireHits("{t}a", "{t}b") // key by key

		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.GetWithTTL("{t}a"), redisbatch.DeleteIfEqual("{t}b", nil)})
		requireAll(t, redisbatch.Failed, results)

		require.NoError(t, cluster.BeginMigration(redisbatch.Slot("t"), (cluster.NodeOf("t")+1)%3))
		results, err := f.GetMany(t.Context(), []string{"{t}missing"})
		requireAll(t, redisbatch.Failed, results)
		assert.ErrorContains(t, err, "asking")
	})
}

func TestAWrongPasswordFailsWritesUnsent(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		login := addUser(t, cluster, "~* "+documentedACL)
		warm := newFixture(t, way, cluster, nil, login)
		warm.store(rig.KeysOn(cluster, 1, 1, "warm:")...)
		addUser(t, cluster, "resetpass >changed")
		require.NoError(t, cluster.Admin(0).ClientKillByFilter(t.Context(), "user", "app").Err())

		for _, f := range []*fixture{warm, newFixture(t, way, cluster, nil, login)} {
			results, err := f.PutMany(t.Context(), itemsOf(rig.KeysOn(cluster, 0, 5, "key:"), 0))
			require.ErrorContains(t, err, "WRONGPASS")
			assert.False(t, redisbatch.Retryable(err))
			requireAll(t, redisbatch.Failed, results)
		}
	})
}

func TestAFullServerFailsWritesAndServesReads(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, &redisbatch.Options{RetryBackoff: time.Millisecond})
		f.store("{t}a", "{t}b")
		require.NoError(t, cluster.Admin(cluster.NodeOf("t")).ConfigSet(t.Context(), "maxmemory", "1").Err())

		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Put("{t}a", nil, 0), redisbatch.PutIfEqual("{t}b", valueOf("{t}b"), nil, 0), redisbatch.Get("{t}a"), redisbatch.Get("{t}b")})
		requireAll(t, redisbatch.Failed, results[:2])
		assert.True(t, redis.IsOOMError(results[0].Err), results[0].Err)
		assert.True(t, redisbatch.Retryable(results[1].Err), results[1].Err)
		requireValues(t, []string{"{t}a", "{t}b"}, results[2:])
	})
}

func TestTLSAnACLUserAndARewritingDialer(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{TLS: true})
		login := addUser(t, cluster, "~* "+documentedACL)
		// go-redis has no TLSConfig and its seed has no address, so only the Dialer can connect.
		f := newFixture(t, way, cluster, nil, login, func(o *redis.ClusterOptions) {
			o.Addrs = []string{"localhost:1"}
			o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
				if addr == "localhost:1" {
					addr = cluster.Addrs()[0]
				}
				return (&tls.Dialer{Config: cluster.TLSConfig()}).DialContext(ctx, network, addr)
			}
		})
		checkSteps(t, f.Client, rig.Seed(t), "", releasedSteps, func(int) {})
		checkMidMigration(t, f, (cluster.NodeOf("t")+1)%3)

		f = newFixture(t, way, cluster, nil, login, func(o *redis.ClusterOptions) { o.TLSConfig = cluster.TLSConfig() })
		f.requireHits("{t}moved")
	})
}

func TestAnnouncedAddressesNeedOnlyMeanSomethingToTheDialer(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{})
		for node := range 3 {
			server := cluster.Admin(node)
			if err := server.ConfigSet(t.Context(), "cluster-announce-hostname", fmt.Sprint("node", node, ".invalid")).Err(); err != nil {
				t.Skip("the server cannot announce a name:", err)
			}
		}
		for node := range 3 {
			server := cluster.Admin(node)
			require.Eventually(t, func() bool {
				return strings.Count(server.ClusterNodes(t.Context()).Val(), ".invalid") == 3
			}, 20*time.Second, 20*time.Millisecond)
		}
		endpoints := func(kind string) {
			for node := range 3 {
				require.NoError(t, cluster.Admin(node).ConfigSet(t.Context(), "cluster-preferred-endpoint-type", kind).Err())
			}
		}
		require.NoError(t, cluster.BeginMigration(redisbatch.Slot("t"), (cluster.NodeOf("t")+1)%3))
		for _, kind := range []string{"hostname", "unknown-endpoint"} { // the second announces an empty host
			endpoints(kind)
			f := newFixture(t, way, cluster, nil, func(o *redis.ClusterOptions) {
				o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
					_, port, _ := net.SplitHostPort(addr)
					return new(net.Dialer).DialContext(ctx, network, "127.0.0.1:"+port)
				}
			})
			keys := append(keysOf(kind, 100), keysOf("{t}"+kind, 3)...)
			f.store(keys...)
			f.requireHits(keys...)
		}
	})
}

func startStandalone(t *testing.T) *realcluster.Server {
	t.Helper()
	rig.RequireServer(t)
	server, err := realcluster.StartStandalone()
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

func TestAStandaloneServerTakesAnyKeysInOneCommand(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var log exchangeLog
		client := way.Single(t, startStandalone(t).Addr(), &redisbatch.Options{Hooks: log.hooks()}).Client

		_, err := client.GetMany(t.Context(), keysOf("key:", 1000))
		require.NoError(t, err)
		assert.Equal(t, 1, log.take()[0].Commands)
		checkAgainstModel(t, client, rig.Seed(t), "", func(int) {})
	})
}

func TestPlainMiniredisServes(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		checkAgainstModel(t, way.Single(t, miniredis.RunT(t).Addr(), nil).Client, rig.Seed(t), "", func(int) {})
	})
}

func TestTheReleasedOpsNeedOnlyTheReleasedPermissions(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 1}, addUser(t, cluster, "~* "+documentedACL))
		checkSteps(t, f.Client, rig.Seed(t), "", releasedSteps, func(int) {})
		checkMidMigration(t, f, (cluster.NodeOf("t")+1)%3)
	})
}

// This is the table of permissions in docs/servers.md.
func TestEachNewOpNeedsExactlyItsDocumentedPermissions(t *testing.T) {
	cases := []struct {
		op    redisbatch.Op
		needs string
	}{
		{redisbatch.Exists("k"), "+exists"},
		{redisbatch.GetAndExpire("k", time.Hour), "+getex"},
		{redisbatch.Increment("k", 1, 0), "+incrby"},
		{redisbatch.Increment("k", 1, time.Hour), "+eval +incrby +pttl +pexpire"},
		{redisbatch.Increment("k", 1<<53, time.Hour), "+eval +incrby +pttl +pexpire +get"},
		{redisbatch.Command("STRLEN", "k"), "+strlen"},
		{redisbatch.Script("return 1", "k"), "+eval"},
		{redisbatch.Atomic(redisbatch.Get("k")), "+multi +exec +get"},
	}
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		const base = "~* -@all +cluster|slots "
		f := newFixture(t, way, cluster, nil, addUser(t, cluster, base))
		for _, c := range cases {
			for _, without := range append(strings.Fields(c.needs), "") {
				require.NoError(t, f.rdb.Set(t.Context(), "k", 1, 0).Err())
				addUser(t, cluster, base+strings.Replace(c.needs, without, "", 1))
				results, err := f.Do(t.Context(), []redisbatch.Op{c.op})
				if results[0].Status == redisbatch.Failed {
					assert.Equal(t, "1", f.rdb.Get(t.Context(), "k").Val(), "%s without %q", c.op.Name(), without)
				}
				assert.Equal(t, without == "", err == nil, "%s without %q: %v", c.op.Name(), without, err)
			}
		}
	})
}
