package redisbatch_test

import (
	"math/rand/v2"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestSlotOfKnownKeys(t *testing.T) {
	for key, want := range map[string]int{
		"": 0, "123456789": 12739, "foo{}{bar}": 8363, "{}abc": 5980, "{abc": 444, "}{abc": 15680,
		"}a{b}": 3300, "foo{{bar}}zap": 4015, "foo{bar}{zap}": 5061, "\U0001F480": 9284,
		"\x81{A\x81}": 16212, "a\x00b": 8383,
	} {
		assert.Equal(t, want, redisbatch.Slot(key), "%q", key)
	}
}

func TestSlotAgreesWithTheServer(t *testing.T) {
	server := rig.SharedReal(t).Admin(0)
	random := rand.New(rand.NewPCG(rig.Seed(t), 0))
	pipe, answers := server.Pipeline(), map[string]*redis.IntCmd{}
	for range 10_000 {
		key := make([]byte, random.IntN(70))
		for i := range key {
			if key[i] = byte(random.Uint32()); random.IntN(12) == 0 {
				key[i] = "{}"[random.IntN(2)]
			}
		}
		answers[string(key)] = pipe.ClusterKeySlot(t.Context(), string(key))
	}
	_, err := pipe.Exec(t.Context())
	require.NoError(t, err)
	for key, answer := range answers {
		require.Equal(t, int(answer.Val()), redisbatch.Slot(key), "%q", key)
	}
}
