package scan_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/scan"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestRandomPatternsMatchWhatARealServerMatches(t *testing.T) {
	rig.RequireServer(t)
	server, err := realcluster.StartStandalone()
	require.NoError(t, err)
	t.Cleanup(server.Close)
	random := rand.New(rand.NewPCG(rig.Seed(t), 0))
	word := func(alphabet string, longest int) string {
		text := make([]byte, 1+random.IntN(longest))
		for i := range text {
			text[i] = alphabet[random.IntN(len(alphabet))]
		}
		return string(text)
	}
	keys := []string{"", "é"}
	for range 300 {
		keys = append(keys, word(`aabbc-]^*\/`, 4))
	}
	slices.Sort(keys)
	keys = slices.Compact(keys)
	for _, key := range keys {
		require.NoError(t, server.Admin().Set(t.Context(), key, "v", 0).Err())
	}
	for range 5000 {
		pattern := word(`aabc***??[[]]^-\`, 7)
		want, _, err := server.Admin().Scan(t.Context(), 0, pattern, 10_000).Result()
		require.NoError(t, err)
		slices.Sort(want)
		got := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !scan.Matches(pattern, key) })
		require.Equal(t, want, got, "pattern %q", pattern)
	}
}
