package rig

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// KeysOn returns the first n keys of the form prefix0, prefix1, ... that a node
// owns. It panics if the node owns no slot that such keys reach.
func KeysOn(c Cluster, node, n int, prefix string) []string {
	// So many misses in a row cannot be chance, even if the node has one slot.
	const hopeless = 50 * keyslot.Count
	keys := make([]string, 0, n)
	for i, misses := 0, 0; len(keys) < n; i++ {
		if key := prefix + strconv.Itoa(i); c.NodeOf(key) == node {
			keys, misses = append(keys, key), 0
		} else if misses++; misses > hopeless {
			panic(fmt.Sprintf("node %d owns no key with prefix %q", node, prefix))
		}
	}
	return keys
}

// Seed returns the seed for a randomised test, and logs how to use it again.
func Seed(t testing.TB) uint64 {
	t.Helper()
	seed := rand.Uint64() // the clock of a bubble always starts at the same time
	if value := os.Getenv("REDISBATCH_SEED"); value != "" {
		var err error
		if seed, err = strconv.ParseUint(value, 10, 64); err != nil {
			t.Fatalf("REDISBATCH_SEED: %v", err)
		}
	}
	t.Logf("to replay: REDISBATCH_SEED=%d go test -run '^%s$'", seed, t.Name())
	return seed
}
