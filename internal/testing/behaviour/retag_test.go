package behaviour

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestTheManualHasTheRecipeThatIsTested(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/tags.md")
	require.NoError(t, err)
	source, err := os.ReadFile("retag_test.go")
	require.NoError(t, err)
	_, recipe, found := strings.Cut(string(source), "\n// moveUnderTags ")
	require.True(t, found)
	assert.Contains(t, string(manual), recipe+"```")
}

// miniredis can DUMP only strings, so this needs real servers.
func TestTheRecipeForMovingKeysUnderTagsLosesNone(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		ctx, texts, hashes := t.Context(), keysOf("text:", 500), keysOf("hash:", 500)
		f.store(texts...)
		ops := []redisbatch.Op{
			redisbatch.Command("RPUSH", "list", "e"), redisbatch.Command("SADD", "set", "m"),
			redisbatch.Command("ZADD", "zset", 1, "m"), redisbatch.Command("XADD", "stream", "*", "f", "v"),
		}
		for _, key := range hashes {
			ops = append(ops, redisbatch.Command("HSET", key, "f", key), redisbatch.Expire(key, time.Hour))
		}
		f.do(ops...)
		halfMove(f, texts[0], (f.cluster.NodeOf(texts[0])+1)%3)
		tags, err := redisbatch.SpreadTags("app:%d", 64)
		require.NoError(t, err)

		for range 2 {
			require.NoError(t, moveUnderTags(ctx, f.Client, tags, "*"))
		}
		for i := range texts {
			require.Equal(t, string(valueOf(texts[i])), f.rdb.Get(ctx, tags.Key(texts[i])).Val())
			require.EqualValues(t, -1, f.rdb.TTL(ctx, tags.Key(texts[i])).Val())
			require.Equal(t, hashes[i], f.rdb.HGet(ctx, tags.Key(hashes[i]), "f").Val())
			require.Greater(t, f.rdb.TTL(ctx, tags.Key(hashes[i])).Val(), 50*time.Minute)
		}
		others := []string{"list", "set", "zset", "stream"}
		for _, key := range others {
			assert.Equal(t, key, f.rdb.Type(ctx, tags.Key(key)).Val())
		}
		assert.EqualValues(t, len(slices.Concat(texts, hashes, others)), f.rdb.DBSize(ctx).Val())
	})
}

// moveUnderTags gives the keys that match pattern their tagged names. It keeps their types and TTLs.
func moveUnderTags(ctx context.Context, client *redisbatch.Client, tags *redisbatch.TagSet, pattern string) error {
	for keys, err := range client.Scan(ctx, redisbatch.ScanOptions{Match: pattern, Count: 200}) {
		if err != nil {
			return err
		}
		var reads []redisbatch.Op
		for _, key := range keys {
			if !strings.HasPrefix(key, "{app:") { // The scan may meet the new names too.
				reads = append(reads, redisbatch.Atomic(redisbatch.Command("DUMP", key), redisbatch.Command("PTTL", key)))
			}
		}
		dumps, err := client.Do(ctx, reads)
		if err != nil {
			return err
		}
		var copies []redisbatch.Op
		var copied []string
		for i, result := range dumps {
			key, dump, pttl := reads[i].Key(), result.Parts()[0], result.Parts()[1]
			if dump.Status == redisbatch.NotFound { // It has expired, or an earlier page had it too.
				continue
			}
			ttl, err := pttl.Reply.Int()
			if err != nil {
				return err
			}
			if ttl == -1 {
				ttl = 0 // RESTORE takes 0 for no expiry.
			} else {
				ttl = max(ttl, 1)
			}
			copies = append(copies, redisbatch.Command("RESTORE", tags.Key(key), ttl, dump.Reply.Bytes(), "REPLACE"))
			copied = append(copied, key)
		}
		if _, err := client.Do(ctx, copies); err != nil {
			return err
		}
		if _, err := client.DeleteMany(ctx, copied); err != nil {
			return err
		}
	}
	return nil
}
