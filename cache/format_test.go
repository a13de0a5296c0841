package cache

import (
	"context"
	"encoding/binary"
	"strconv"
	"strings"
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
		require.NoError(t, c.Invalidate(t.Context(), keys...))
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
}

const (
	goldenStamp  = "\xc1\x00\x72\x62T" + "\x00\x00\x00\x00\x00\x00\x01\x02" + "\x00\x00\x00\x00\x00\x00\x03\x04" + "\x05"
	goldenReload = "\xc1\x00\x72\x62R" + "0123456789abcdef" + "\x00\x00\x00\x00\x00\x00\x08\x00" + "\x00\x00\x00\x00\x00\x00\x07\x00"
)

func TestEachKindOfEntryIsGolden(t *testing.T) {
	tok, s := token([]byte("0123456789abcdef")), stamp{stored: 0x102, retry: 0x304, failures: 5}
	assert.Equal(t, "\xc1\x00\x72\x62L0123456789abcdef", string(leaseEntry(tok)))
	assert.Equal(t, goldenStamp+"v", string(withStamp([]byte("v"), s)))
	assert.Equal(t, goldenReload+"v", string(withReload([]byte("v"), tok, 0x800, 0x700)))

	reload := func(e entry) entry {
		e.token, e.until, e.expires = tok, 0x800, 0x700
		return e
	}
	for _, tc := range []struct {
		stored string
		now    unixMilli
		want   entry
	}{
		{"\xc1\x00\x72\x62L0123456789abcdef", 0, entry{kind: entryLease, token: tok}},
		{goldenStamp + "v", 0, entry{kind: entryValue, payload: []byte("v"), stamp: s}},
		{goldenStamp, 0, entry{kind: entryValue, payload: []byte{}, stamp: s}},
		{goldenStamp + "\xc1\x00\x72\x62N", 0, entry{kind: entryAbsence, stamp: s}},
		{goldenStamp + "\xc1\x00\x72\x62V" + goldenStamp, 0, entry{kind: entryValue, payload: []byte(goldenStamp), stamp: s}},
		{goldenStamp[:len(goldenStamp)-1], 0, entry{}},
		{goldenReload + "v", 0x6ff, reload(entry{kind: entryValue, payload: []byte("v")})},
		{goldenReload + goldenStamp + "v", 0x6ff, reload(entry{kind: entryValue, payload: []byte("v"), stamp: s})},
		{goldenReload + "v", 0x700, reload(entry{kind: entryLease})},
		{goldenReload + "v", 0x800, reload(entry{})},
		{goldenReload[:len(goldenReload)-1], 0, entry{}},
	} {
		assert.Equal(t, tc.want, parse([]byte(tc.stored), tc.now), "%q at %#x", tc.stored, tc.now)
	}
}

func TestRefreshAfterStoresAStampAndAReloadCarriesIt(t *testing.T) {
	everywhere(t, func(t *testing.T, w *world) {
		var during string
		c := w.cache(refreshAfter(time.Minute), loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			during = w.stored("k")
			return w.load(ctx, keys)
		}))
		before := time.Now().UnixMilli()
		w.get(c, "k")
		stored := w.stored("k")
		assert.Equal(t, "\xc1\x00\x72\x62T", stored[:5])
		assert.InDelta(t, before, binary.BigEndian.Uint64([]byte(stored[5:])), float64(time.Now().UnixMilli()-before))
		assert.Equal(t, strings.Repeat("\x00", 9)+valueOf("k"), stored[13:])

		require.NoError(t, c.Refresh(t.Context(), []string{"k"}))
		assert.Equal(t, "\xc1\x00\x72\x62R", during[:5])
		assert.Equal(t, strings.Repeat("\x00", 8)+stored, during[29:])
	})
}

// FuzzParse takes its input both as a stored entry and as a codec's bytes.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{"", "v", absenceMarker, escapePrefix, string(newLease()), goldenStamp, goldenReload, goldenReload + goldenStamp + "v"} {
		f.Add([]byte(seed), int64(0x6ff))
		f.Add([]byte(seed[:len(seed)/2]), int64(0x700))
	}
	f.Fuzz(func(t *testing.T, data []byte, at int64) {
		now, s := unixMilli(at), stamp{stored: unixMilli(at), failures: 1}
		if e := parse(data, now); e.answers() {
			// A reload takes over any answer, and a failed one restamps it.
			old := withoutReload(data)
			for _, stored := range [][]byte{old, withReload(old, token{}, 0, 0), withStamp(old, s)} {
				again := parse(stored, now)
				require.Equal(t, e.kind, again.kind)
				require.Equal(t, string(e.payload), string(again.payload))
			}
		}
		plain := escape(data)
		for _, stored := range [][]byte{plain, withStamp(plain, s), withReload(withStamp(plain, s), token{}, now, 0)} {
			e := parse(stored, now)
			require.Equal(t, entryValue, e.kind)
			require.Equal(t, string(data), string(e.payload))
		}
	})
}

func TestTheDefaultCodecStoresPlainJSON(t *testing.T) {
	type user struct {
		Name string `json:"name"`
	}
	each(t, func(t *testing.T, w *world) {
		c := newCache(w, w.client(), Config[int, user]{Key: strconv.Itoa, TTL: time.Hour})
		require.NoError(t, c.PutMany(t.Context(), map[int]user{1: {"one"}}))
		assert.Equal(t, `{"name":"one"}`, w.stored("1"))
		w.store("2", `{"name":"two"}`)
		w.store("3", `{"name":`)
		users, err := c.GetMany(t.Context(), []int{1, 2, 3})
		require.NoError(t, err)
		assert.Equal(t, map[int]user{1: {"one"}, 2: {"two"}}, users)
	})
}
