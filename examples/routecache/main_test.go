package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestLaterPassesHitAndTagsSaveCommandsWithTheSameAnswers(t *testing.T) {
	url := "redis://" + rig.SharedReal(t).Addrs()[0]
	tags, err := redisbatch.SpreadTags("%d", 64)
	require.NoError(t, err)
	plain, err := dispatch(url, func(key string) string { return key }, nil)
	require.NoError(t, err)
	tagged, err := dispatch(url, tags.Key, nil)
	require.NoError(t, err)
	local, err := dispatch(url, tags.Key, &cache.LocalConfig{MaxBytes: 16 << 20})
	require.NoError(t, err)

	assert.Zero(t, plain[0].hits)
	for i := 1; i < len(plain); i++ {
		assert.Greater(t, plain[i].hits, plain[i].routes*3/4)
		assert.Less(t, tagged[i].commands, plain[i].commands/2)
		assert.Equal(t, plain[i].meanPickup, tagged[i].meanPickup)
		assert.Equal(t, plain[i].meanPickup, local[i].meanPickup)
	}
	last := local[len(local)-1]
	assert.Greater(t, last.localHits, last.routes/2)
	assert.Less(t, last.ops, tagged[len(tagged)-1].ops/2)
}

func TestSecondsTakeTwoBytes(t *testing.T) {
	data, err := secondsCodec{}.Marshal(time.Hour)
	require.NoError(t, err)
	assert.Len(t, data, 2)
	decoded, err := secondsCodec{}.Unmarshal(data)
	require.NoError(t, err)
	assert.Equal(t, time.Hour, decoded)
	_, err = secondsCodec{}.Unmarshal(data[:1])
	assert.Error(t, err)
}
