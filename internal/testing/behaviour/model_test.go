package behaviour

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A step is an op in a form that the model can read.
type step struct {
	name       string // of the op's constructor
	key        string
	old, value []byte
	ttl        time.Duration
	parts      []step // of an Atomic
}

// The names of steps to choose from. A name that is repeated is more likely.
var (
	releasedSteps = strings.Fields("Get Get Get GetWithTTL Put Put PutIfAbsent PutIfPresent PutIfEqual Delete DeleteIfEqual Expire")
	allSteps      = slices.Concat(releasedSteps, strings.Fields("Exists GetAndExpire Increment Increment Command Script Atomic Atomic"))
)

// randomStep returns a step with one of names. Its TTL, if it has one, outlasts
// the test. It is an Increment only if value is a number, which every value of
// that key must then be.
func randomStep(random *rand.Rand, names []string, key string, old, value []byte) step {
	s := step{name: names[random.IntN(len(names))], key: key, old: old, value: value, ttl: time.Duration(random.IntN(2)) * time.Hour}
	if s.name == "Increment" && number(string(value)) == 0 {
		s.name = "Get"
	}
	for size := 1 + random.IntN(3); s.name == "Atomic" && len(s.parts) < size; {
		if part := randomStep(random, names, key, old, value); part.name != "Atomic" {
			s.parts = append(s.parts, part)
			if strings.HasPrefix(part.name, "Delete") {
				break // in a migrating slot, a server would refuse a script after it
			}
		}
	}
	return s
}

func (s step) onlyReads() bool {
	if s.name == "Atomic" {
		return !slices.ContainsFunc(s.parts, func(part step) bool { return !part.onlyReads() })
	}
	return s.name == "Get" || s.name == "GetWithTTL" || s.name == "Exists" || s.name == "Command"
}

// number is 0 for anything that is not one.
func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}

func (s step) op() redisbatch.Op {
	switch s.name {
	case "Get":
		return redisbatch.Get(s.key)
	case "GetWithTTL":
		return redisbatch.GetWithTTL(s.key)
	case "Put":
		return redisbatch.Put(s.key, s.value, s.ttl)
	case "PutIfAbsent":
		return redisbatch.PutIfAbsent(s.key, s.value, s.ttl)
	case "PutIfPresent":
		return redisbatch.PutIfPresent(s.key, s.value, s.ttl)
	case "PutIfEqual":
		return redisbatch.PutIfEqual(s.key, s.old, s.value, s.ttl)
	case "Delete":
		return redisbatch.Delete(s.key)
	case "DeleteIfEqual":
		return redisbatch.DeleteIfEqual(s.key, s.old)
	case "Expire":
		return redisbatch.Expire(s.key, time.Hour)
	case "Exists":
		return redisbatch.Exists(s.key)
	case "GetAndExpire":
		return redisbatch.GetAndExpire(s.key, time.Hour)
	case "Increment":
		return redisbatch.Increment(s.key, number(string(s.value)), s.ttl)
	case "Command":
		return redisbatch.Command("GETRANGE", s.key, 0, -1)
	case "Script": // a swap
		return redisbatch.Script("local old = redis.call('get', KEYS[1]) redis.call('set', KEYS[1], ARGV[1]) return old or ''", s.key, s.value)
	case "Atomic":
		return redisbatch.Atomic(opsOf(s.parts)...)
	}
	panic("no such step: " + s.name)
}

func opsOf(steps []step) []redisbatch.Op {
	ops := make([]redisbatch.Op, len(steps))
	for i, s := range steps {
		ops[i] = s.op()
	}
	return ops
}

// A cell is the model of one key.
type cell struct {
	value           string
	exists, expires bool
}

// apply returns the cell after s, and the status that s must have.
func (c cell) apply(s step) (cell, redisbatch.Status) {
	written := cell{value: string(s.value), exists: true, expires: s.ttl > 0}
	switch {
	case s.name == "Put", s.name == "PutIfAbsent" && !c.exists:
		return written, redisbatch.OK
	case s.name == "Increment":
		sum := number(c.value) + number(string(s.value))
		return cell{value: fmt.Sprint(sum), exists: true, expires: c.expires || s.ttl > 0}, redisbatch.OK
	case s.name == "Command":
		return c, redisbatch.OK
	case s.name == "Script":
		return cell{value: string(s.value), exists: true}, redisbatch.OK
	case s.name == "Atomic":
		for _, part := range s.parts {
			c, _ = c.apply(part)
		}
		return c, redisbatch.OK
	case !c.exists:
		return c, redisbatch.NotFound
	case s.name == "PutIfAbsent", strings.HasSuffix(s.name, "IfEqual") && c.value != string(s.old):
		return c, redisbatch.Conflict
	case s.name == "PutIfPresent", s.name == "PutIfEqual":
		return written, redisbatch.OK
	case s.name == "Delete", s.name == "DeleteIfEqual":
		return cell{}, redisbatch.OK
	case s.name == "Expire", s.name == "GetAndExpire":
		c.expires = true
	}
	return c, redisbatch.OK
}

// explains reports whether result is the answer to s on c.
func (c cell) explains(s step, result redisbatch.Result) bool {
	after, status := c.apply(s)
	if result.Status != status {
		return false
	}
	switch {
	case status == redisbatch.OK && strings.HasPrefix(s.name, "Get"):
		return result.Value != nil && string(result.Value) == c.value && (result.TTL > 0) == (s.name == "GetWithTTL" && c.expires)
	case s.name == "Increment":
		return string(result.Reply.Bytes()) == after.value
	case s.name == "Command", s.name == "Script":
		return result.Reply.Bytes() != nil && string(result.Reply.Bytes()) == c.value
	case s.name == "Atomic":
		return slices.EqualFunc(s.parts, result.Parts(), func(part step, answer redisbatch.Result) bool {
			before := c
			c, _ = c.apply(part)
			return before.explains(part, answer)
		})
	}
	return result.Value == nil && result.TTL == 0
}

// checkAgainstModel runs seeded random batches on keys under prefix, and holds
// each result against a map. It calls between before each batch.
func checkAgainstModel(t *testing.T, client *redisbatch.Client, seed uint64, prefix string, between func(batch int)) {
	t.Helper()
	checkSteps(t, client, seed, prefix, allSteps, between)
}

func checkSteps(t *testing.T, client *redisbatch.Client, seed uint64, prefix string, names []string, between func(batch int)) {
	t.Helper()
	random := rand.New(rand.NewPCG(seed, 0))
	model := map[string]cell{}
	for batch := range sized(24, 6) {
		between(batch)
		steps := make([]step, random.IntN(120))
		spread := []int{20, 2}[batch%2] // every other batch is full of repeated keys
		for i := range steps {
			n, values := random.IntN(spread), []string{"", "x", "y"}
			if n%2 == 0 {
				values = []string{"1", "2", "-1"}
			}
			key := fmt.Sprint([]string{"", "{a}", "{b}"}[random.IntN(3)], prefix, n)
			steps[i] = randomStep(random, names, key, []byte(values[random.IntN(3)]), []byte(values[random.IntN(3)]))
		}
		results, err := client.Do(t.Context(), opsOf(steps))
		require.NoError(t, err)
		require.Len(t, results, len(steps))
		for i, s := range steps {
			require.True(t, model[s.key].explains(s, results[i]),
				"batch %d, op %d: %+v on %+v gave %+v", batch, i, s, model[s.key], results[i])
			model[s.key], _ = model[s.key].apply(s)
		}
	}
}

func TestRandomBatchesMatchAMapUnderEveryTuning(t *testing.T) {
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		seed := rig.Seed(t)
		for n, opts := range []redisbatch.Options{
			{},
			{MaxKeysPerPipeline: 1},
			{MaxKeysPerPipeline: 3, MaxParallelism: 1},
			{MaxKeysPerPipeline: 16, MaxBytesPerPipeline: 40, MaxParallelism: 2},
			{MaxKeysPerPipeline: math.MaxInt, MaxBytesPerPipeline: math.MaxInt},
		} {
			checkAgainstModel(t, newFixture(t, way, cluster, &opts).Client, seed, fmt.Sprint(n, ":"), func(int) {})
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
				require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot(tag), next))
			case 1:
				require.NoError(t, f.cluster.MigrateKeys(keysOf(tag, 10)...))
			case 2:
				require.NoError(t, f.cluster.MoveSlot(redisbatch.Slot(tag), next))
			}
		})
	})
}

func TestOtherGoRedisOptionsChangeNoAnswer(t *testing.T) {
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		seed := rig.Seed(t)
		layout := rig.Client(t, cluster.Addrs()).ClusterSlots(t.Context()).Val()
		for name, option := range map[string]tweak{
			"ContextTimeoutEnabled": func(o *redis.ClusterOptions) { o.ContextTimeoutEnabled = true },
			"MaxRedirects":          func(o *redis.ClusterOptions) { o.MaxRedirects = -1 },
			"RouteRandomly":         func(o *redis.ClusterOptions) { o.RouteRandomly = true },
			"tiny pools":            func(o *redis.ClusterOptions) { o.PoolSize, o.PipelinePoolSize = 1, 1 },
			"tiny buffers":          func(o *redis.ClusterOptions) { o.PipelineReadBufferSize, o.PipelineWriteBufferSize = 64, 64 },
			"ClientSideCacheConfig": func(o *redis.ClusterOptions) { o.ClientSideCacheConfig = &redis.ClientSideCacheConfig{} },
			"ClusterSlots": func(o *redis.ClusterOptions) {
				o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) { return layout, nil }
			},
		} {
			t.Run(name, func(t *testing.T) {
				checkAgainstModel(t, newFixture(t, way, cluster, nil, option).Client, seed, name, func(int) {})
			})
		}
	})
}
