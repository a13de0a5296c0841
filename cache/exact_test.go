package cache

import (
	"context"
	"errors"
	"math/big"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
)

// These are the tests of promise 11 through a Cache. Package exactjson has many more values.

// withDefaults returns a Cache whose Load gives row for every key.
func withDefaults[V any](w *world, row V, codec Codec[V]) *Cache[string, V] {
	return newCache(w, w.client(), Config[string, V]{
		Key: strings.Clone, TTL: time.Hour, Codec: codec, OnError: w.absorb,
		Load: func(_ context.Context, keys []string) (map[string]V, error) {
			time.Sleep(100 * time.Millisecond)
			rows := map[string]V{}
			for _, key := range keys {
				rows[key] = row
			}
			return rows, nil
		},
	})
}

// readTwice checks that each of two reads gives row, and returns how many hit.
func readTwice[V any](w *world, key string, row V, codec Codec[V]) (hits uint64) {
	c := withDefaults(w, row, codec)
	for range 2 {
		got, _, err := c.Get(w.t.Context(), key)
		require.NoError(w.t, err)
		assert.Equal(w.t, row, got)
	}
	return c.Stats().Hits
}

func TestAHitEqualsTheMissWithMarshalJSONOnAFieldsPointer(t *testing.T) {
	type account struct{ Balance big.Int }
	each(t, func(t *testing.T, w *world) {
		assert.EqualValues(t, 1, readTwice(w, "default", account{*big.NewInt(100)}, nil))
		assert.EqualValues(t, 1, readTwice(w, "explicit", account{*big.NewInt(100)}, JSON[account]{}))
	})
}

func TestAValueThatJSONWouldAlterIsReturnedAndNotCached(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		assert.Zero(t, readTwice(w, "text", "caf\xe9", nil))
		assert.Zero(t, readTwice(w, "number", map[string]any{"id": 9007199254740993}, nil))
		assert.Empty(t, w.stored("text")+w.stored("number"))
		assert.ErrorContains(t, errors.Join(w.absorbedErrors()...), "UTF-8")
		assert.ErrorContains(t, errors.Join(w.absorbedErrors()...), "rounded")

		c := withDefaults(w, "caf\xe9", nil)
		assert.ErrorContains(t, c.PutMany(t.Context(), map[string]string{"text": "caf\xe9"}), "UTF-8")
		together(50, func(int) {
			got, _, err := c.Get(within(t, time.Second), "text")
			assert.NoError(t, err)
			assert.Equal(t, "caf\xe9", got)
		})
		assert.LessOrEqual(t, c.Stats().Loads, uint64(2), "a crowd still shares its loads")
	})
}

func TestNewRefusesAnUnexportedFieldUnlessItIsTaggedOrThereIsACodec(t *testing.T) {
	type account struct{ balance int } //nolint:unused // only reflection looks at it
	type tagged struct {
		balance int `json:"-"` //nolint:unused // only reflection looks at it
	}
	client := new(redisbatch.Client)
	_, err := New(client, Config[string, account]{Key: strings.Clone, TTL: time.Hour})
	assert.ErrorContains(t, err, "field balance of cache.account is unexported")
	assert.ErrorContains(t, err, "Config.Codec to cache.JSON[cache.account]{}")
	_, err = New(client, Config[string, account]{Key: strings.Clone, TTL: time.Hour, Codec: JSON[account]{}})
	assert.NoError(t, err)
	_, err = New(client, Config[string, tagged]{Key: strings.Clone, TTL: time.Hour})
	assert.NoError(t, err)
}

func TestAnEntryThatLacksAFieldIsAMiss(t *testing.T) {
	type user struct{ Name, Email string }
	each(t, func(t *testing.T, w *world) {
		w.store("renamed", `{"Name":"old","Mail":"old"}`)
		w.store("added", `{"Name":"old"}`)
		w.store("dropped", `{"Name":"old","Age":3,"Email":"old"}`)
		users, err := withDefaults(w, user{"new", "new"}, nil).GetMany(t.Context(), []string{"renamed", "added", "dropped"})
		require.NoError(t, err)
		assert.Equal(t, map[string]user{"renamed": {"new", "new"}, "added": {"new", "new"}, "dropped": {"old", "old"}}, users)
		assert.JSONEq(t, `{"Name":"new","Email":"new"}`, w.stored("renamed"))
	})
}
