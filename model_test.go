package redisbatch

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/rig"
)

// A cell is the model of one key.
type cell struct {
	value           string
	exists, expires bool
}

// apply returns the cell after op, and the status that op must have.
func (c cell) apply(op Op) (cell, Status) {
	written := cell{value: string(op.value), exists: true, expires: op.ttl > 0}
	switch {
	case op.kind == opPut, op.kind == opPutIfAbsent && !c.exists:
		return written, OK
	case !c.exists:
		return c, NotFound
	case op.kind == opPutIfAbsent, (op.kind == opPutIfEqual || op.kind == opDeleteIfEqual) && c.value != string(op.old):
		return c, Conflict
	case op.kind == opPutIfPresent, op.kind == opPutIfEqual:
		return written, OK
	case op.kind == opDelete, op.kind == opDeleteIfEqual:
		return cell{}, OK
	case op.kind == opExpire:
		c.expires = true
	}
	return c, OK
}

// explains reports whether result is the answer to op on c.
func (c cell) explains(op Op, result Result) bool {
	_, status := c.apply(op)
	if status != OK || op.kind.writes() {
		return result.Status == status && result.Value == nil && result.TTL == 0
	}
	return result.Status == OK && result.Value != nil && string(result.Value) == c.value &&
		(result.TTL > 0) == (op.kind == opGetWithTTL && c.expires)
}

// randomOp returns an op of any kind. Its TTL, if it has one, outlasts the test.
func randomOp(random *rand.Rand, key string, old, value []byte) Op {
	ttl := time.Duration(random.IntN(2)) * time.Hour
	ops := []Op{
		Get(key), Get(key), Get(key), GetWithTTL(key), Put(key, value, 0), Put(key, value, ttl),
		PutIfAbsent(key, value, ttl), PutIfPresent(key, value, ttl), PutIfEqual(key, old, value, ttl),
		Delete(key), DeleteIfEqual(key, old), Expire(key, time.Hour),
	}
	return ops[random.IntN(len(ops))]
}

// checkAgainstModel runs seeded random batches on keys under prefix, and holds
// each result against a map. It calls between before each batch.
func checkAgainstModel(t *testing.T, client *Client, seed uint64, prefix string, between func(batch int)) {
	t.Helper()
	random := rand.New(rand.NewPCG(seed, 0))
	model := map[string]cell{}
	for batch := range 25 {
		between(batch)
		ops := make([]Op, random.IntN(120))
		for i := range ops {
			key := fmt.Sprint([]string{"", "{a}", "{b}"}[random.IntN(3)], prefix, random.IntN(20))
			values := []string{"", "x", "y"}
			ops[i] = randomOp(random, key, []byte(values[random.IntN(3)]), []byte(values[random.IntN(3)]))
		}
		results, err := client.Do(t.Context(), ops)
		require.NoError(t, err)
		require.Len(t, results, len(ops))
		for i, op := range ops {
			require.True(t, model[op.key].explains(op, results[i]),
				"batch %d, op %d: %+v on %+v gave %+v", batch, i, op, model[op.key], results[i])
			model[op.key], _ = model[op.key].apply(op)
		}
	}
}

func TestRandomBatchesMatchAMapUnderEveryTuning(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		seed := rig.Seed(t)
		for n, opts := range []Options{
			{},
			{MaxKeysPerPipeline: 1},
			{MaxKeysPerPipeline: 3, MaxParallelism: 1},
			{MaxKeysPerPipeline: 16, MaxBytesPerPipeline: 40, MaxParallelism: 2},
			{MaxKeysPerPipeline: math.MaxInt, MaxBytesPerPipeline: math.MaxInt},
		} {
			checkAgainstModel(t, newFixture(t, cluster, &opts).Client, seed, fmt.Sprint(n, ":"), func(int) {})
		}
	})
}

func TestRandomBatchesMatchAMapAcrossRedirects(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		checkAgainstModel(t, f.Client, rig.Seed(t), "", func(batch int) {
			tag := []string{"{a}", "{b}"}[batch/3%2]
			next := (f.cluster.NodeOf(tag) + 1) % 3
			switch batch % 3 {
			case 0:
				require.NoError(t, f.cluster.BeginMigration(Slot(tag), next))
			case 1:
				require.NoError(t, f.cluster.MigrateKeys(keysOf(tag, 10)...))
			case 2:
				require.NoError(t, f.cluster.MoveSlot(Slot(tag), next))
			}
		})
	})
}
