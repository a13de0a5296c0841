package behaviour

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestALaterLoginTakesOneRoundTrip(t *testing.T) {
	const roundTrip = 100 * time.Millisecond
	rig.Bubble(t, func(t *testing.T) {
		f := newFaultyFixture(t, rig.Open, rig.Fake(t, 1), nil, func(o *redis.ClusterOptions) { o.ClientName = "named" })
		f.net.SetLatency(f.addr(0), roundTrip)
		f.do(redisbatch.Get("k"))
		f.awaitIdle()
		start := time.Now()
		f.do(redisbatch.Put("k", nil, 0))
		assert.Equal(t, 2, f.net.Dials(f.addr(0)))
		assert.Equal(t, 3*roundTrip, time.Since(start), "TCP's, the login's and the put's")
	})
}

func TestALaterLoginThatIsRefusedCarriesNoCall(t *testing.T) {
	cluster := rig.SharedReal(t)
	var password atomic.Pointer[string]
	password.Store(new("pw"))
	addUser(t, cluster, "~* +@all")
	f := newFixture(t, rig.Open, cluster, &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) {
		o.CredentialsProviderContext = func(context.Context) (string, string, error) { return "app", *password.Load(), nil }
	})
	f.store("k")
	admin := cluster.Admin(cluster.NodeOf("k"))

	// The default user could run the rest of the handshake, and the call.
	password.Store(new("tangerine"))
	require.NoError(t, admin.ClientKillByFilter(t.Context(), "user", "app").Err())
	require.True(t, rig.Eventually(func() bool {
		result := f.DoOne(t.Context(), redisbatch.Get("k"))
		require.Equal(t, redisbatch.Failed, result.Status)
		assert.NotContains(t, result.Err.Error(), "tangerine")
		return redis.IsAuthError(result.Err)
	}))

	password.Store(new("pw"))
	require.True(t, rig.Eventually(func() bool { return f.DoOne(t.Context(), redisbatch.Get("k")).Status == redisbatch.OK }))
}
