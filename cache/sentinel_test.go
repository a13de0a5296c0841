package cache

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// Neither old primary closes its connections or sends a notice.
func TestLocalFollowsASentinelFailover(t *testing.T) {
	t.Parallel()
	rig.RequireServer(t)
	for name, disable := range map[string]func(*realcluster.Server) error{
		"planned": func(*realcluster.Server) error { return nil },
		"frozen":  (*realcluster.Server).Freeze,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			group, err := realcluster.StartSentinel()
			require.NoError(t, err)
			t.Cleanup(group.Close)
			client, err := redisbatch.OpenURL("redis://"+group.Addrs()[0]+"?master_name="+realcluster.MasterName, nil)
			require.NoError(t, err)
			defer client.Close()
			var source atomic.Value
			c, err := New(client, config{
				Key: func(key string) string { return key }, TTL: time.Hour, Local: &LocalConfig{MaxBytes: 1 << 20, MaxAge: time.Hour},
				Load: func(context.Context, []string) (map[string]string, error) {
					return map[string]string{"a": source.Load().(string)}, nil
				},
			})
			require.NoError(t, err)
			defer c.Close()

			for _, version := range []string{"before the failover", "after it", "later still"} {
				if version == "after it" {
					require.NoError(t, errors.Join(disable(group.Primary()), group.Failover()))
				}
				source.Store(version)
				require.NoError(t, group.Primary().Admin().Del(t.Context(), "a").Err())
				require.True(t, rig.Eventually(func() bool {
					before := c.Stats().LocalHits
					got, err := c.GetMany(t.Context(), []string{"a"})
					return err == nil && got["a"] == version && c.Stats().LocalHits > before
				}), "memory serves the value from %s", version)
			}
		})
	}
}
