package behaviour

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestAScriptsErrorThatReadsLikeARedirectMovesNoSlot(t *testing.T) {
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{Hooks: log.hooks()})
		skipWithoutEvalRO(t, f)
		f.store("k")
		log.take()
		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.EvalRO(`return {err='MOVED to archive'}`, []string{"k"})})
		requireAll(t, redisbatch.Failed, results)
		f.requireHits("k")
		for _, exchange := range log.take() {
			assert.Equal(t, f.addr(cluster.NodeOf("k")), exchange.Addr)
		}
	})
}

func TestAScriptThatRaisesStopsNoLaterOpHoweverTheCallIsCut(t *testing.T) {
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		for _, keys := range []int{0, 1} {
			f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: keys})
			results, _ := f.Do(t.Context(), []redisbatch.Op{
				redisbatch.Get("k"), redisbatch.Get("k"), redisbatch.Get("k"), // A pipeline for one key takes four ops.
				redisbatch.Script(`redis.call('SET', KEYS[1], 1) return redis.call('HGET', KEYS[1], 'f')`, "k"), redisbatch.Put("k", nil, 0),
			})
			assert.Equal(t, []redisbatch.Status{redisbatch.Unknown, redisbatch.OK}, statuses(results[3:]), "MaxKeysPerPipeline %d", keys)
		}
	})
}

func TestThePrimaryConfirmsAnEvalROThatLacksAKeyOnAReplica(t *testing.T) {
	withReplicas(t, func(t *testing.T, r *replicated) {
		r.keys = rig.KeysOn(r.fake, 0, 2, "key")
		present, missing := r.keys[0], r.keys[1]
		r.store(r.keys...)
		r.warmUp()
		r.do(redisbatch.Delete(missing))
		for key, want := range map[string]string{present: string(valueOf(present)), missing: "default"} {
			r.log.take()
			results := r.do(redisbatch.EvalRO(`return redis.call('GET', KEYS[1]) or 'default'`, []string{key}))
			assert.Equal(t, want, string(results[0].Value))
			exchanges := r.log.take()
			require.NotEmpty(t, exchanges)
			assert.Equal(t, key == present, exchanges[len(exchanges)-1].Replica)
		}
	})
}

// The server's words for an undeclared key are those for a key that has just expired in a migrating slot.
func TestAnEvalROThatReadsAKeyOfAnotherNodeKeepsItsError(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil)
		skipWithoutEvalRO(t, f)
		declared, other := rig.KeysOn(cluster, 0, 1, "key"), rig.KeysOn(cluster, 1, 1, "key")
		result := f.DoOne(t.Context(), redisbatch.EvalRO(`return redis.call('GET', ARGV[1])`, declared, other))
		assert.Equal(t, redisbatch.Failed, result.Status)
		assert.ErrorContains(t, result.Err, "non local key")
		assert.False(t, redisbatch.Retryable(result.Err), result.Err)
	})
}
