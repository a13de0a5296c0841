package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestQuickstartReportsItsCallsAndLeavesOtherKeysAlone(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		rdb := rig.Client(t, cluster.Addrs())
		require.NoError(t, rdb.Set(t.Context(), "other", "kept", 0).Err())
		var out strings.Builder
		require.NoError(t, run(&out, "redis://"+cluster.Addrs()[0]))
		assert.Equal(t, `PutMany    2500 items, 3 exchanges: 2500 OK
GetMany    3000 items, 3 exchanges: 2500 OK 500 NotFound
           redisbatch:quickstart:42 is "value 42"
DeleteMany 3000 items, 3 exchanges: 2500 OK 500 NotFound
`, out.String())
		assert.Equal(t, "kept", rdb.Get(t.Context(), "other").Val())
		assert.EqualValues(t, 1, rdb.DBSize(t.Context()).Val())
	})
}
