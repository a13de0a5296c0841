package cache

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These bytes are stored data. If a test here fails, a release would misread
// what another has stored: fix the code, not the test.

func TestStoredFormatIsGolden(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		rows := map[string]string{"plain": "hello", "empty": "", "near": "\xc1\x00r", "escaped": "\xc1\x00rbN"}
		golden := map[string]string{
			"plain": "hello", "empty": "", "near": "\xc1\x00\x72",
			"escaped": "\xc1\x00\x72\x62V\xc1\x00\x72\x62N", "absent": "\xc1\x00\x72\x62N",
		}
		keys := []string{"plain", "empty", "near", "escaped", "absent"}
		var leases []string
		c := w.cache(func(cfg *config) { cfg.NotFoundTTL = time.Hour }, loading(func(context.Context, []string) (map[string]string, error) {
			leases = append(leases, w.stored("plain"))
			assert.InDelta(t, 11*time.Second, w.rdb.PTTL(t.Context(), "plain").Val(), float64(time.Second-1))
			return rows, nil
		}))

		w.get(c, keys...)
		for key, want := range golden {
			stored, err := w.rdb.Get(t.Context(), key).Result()
			require.NoError(t, err)
			assert.Equal(t, want, stored)
		}
		require.NoError(t, c.Refresh(t.Context(), keys))
		require.Len(t, leases, 2)
		assert.Len(t, leases[0], 21)
		assert.Equal(t, "\xc1\x00\x72\x62L", leases[0][:5])
		assert.NotEqual(t, leases[0], leases[1])

		for key, stored := range golden {
			w.store(key, stored)
		}
		assert.Equal(t, rows, w.get(w.cache(), keys...))
		assert.Empty(t, w.takeLoads())
	})
	kind, _ := parse([]byte("\xc1\x00\x72\x62L0123456789abcdef"))
	assert.Equal(t, storedLease, kind)
}

func TestTheDefaultCodecStoresPlainJSON(t *testing.T) {
	type user struct {
		Name string `json:"name"`
	}
	each(t, func(t *testing.T, w *world) {
		c, err := New(w.client(), Config[int, user]{Key: strconv.Itoa, TTL: time.Hour})
		require.NoError(t, err)
		require.NoError(t, c.PutMany(t.Context(), map[int]user{1: {"one"}}))
		assert.Equal(t, `{"name":"one"}`, w.stored("1"))
		w.store("2", `{"name":"two"}`)
		w.store("3", `{"name":`)
		users, err := c.GetMany(t.Context(), []int{1, 2, 3})
		require.NoError(t, err)
		assert.Equal(t, map[int]user{1: {"one"}, 2: {"two"}}, users)
	})
}
