package plan

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/wire"
)

// batchOf reads ops such as "w:a r:a,b", which write or read keys. A key's slot is its first byte.
func batchOf(text string) (*Batch, []wire.Op) {
	var b Batch
	var ops []wire.Op
	for word := range strings.FieldsSeq(text) {
		kind := map[byte]wire.Kind{'w': wire.Eval, 'r': wire.EvalRO}[word[0]]
		ops = append(ops, wire.NewScript(kind, "", strings.Split(word[2:], ","), nil))
		b.Items = append(b.Items, Item{Kind: kind, Slot: uint16(word[2])})
	}
	return &b, ops
}

func sequencesOf(b *Batch) string {
	var all [][]int
	for i := range b.Items {
		if !b.Items[i].Follows && b.Successor(i) != 0 {
			sequence := []int{i}
			for next := b.Successor(i); next != 0; next = b.Successor(next) {
				sequence = append(sequence, next)
			}
			all = append(all, sequence)
		}
	}
	return fmt.Sprint(all)
}

func TestOpsOnAWrittenKeyAreLinkedInOrder(t *testing.T) {
	for text, want := range map[string]string{
		"w:a w:b r:c":                  "[]",
		"r:a r:a w:ab":                 "[]",
		"r:a w:a r:a":                  "[[0 1 2]]",
		"w:a w:b w:ab w:b r:ab r:a":    "[[0 5] [1 3] [2 4]]",
		"w:a w:ab w:a,ab r:ac":         "[[0 1 2]]",
		"w:a,ab w:ac,ad r:ab,ac w:ae":  "[[0 1 2]]",
		"w:a r:a,ab r:ab":              "[[0 1]]",
		"r:a,ab r:ab,ac w:ac r:a w:ab": "[[0 1 2 4]]",
		"w:a,b w:b w:b":                "[[1 2]]",
	} {
		b, ops := batchOf(text)
		LinkAcrossKeys(t.Context(), b, func(i int) *wire.Op { return &ops[i] }, true)
		assert.Equal(t, want, sequencesOf(b), text)
		if !strings.Contains(text, ",") {
			b, _ = batchOf(text)
			Link(t.Context(), b, func(i int) string { return ops[i].Key })
			assert.Equal(t, want, sequencesOf(b), text)
		}
	}

	b, ops := batchOf("w:a,b w:b w:b")
	LinkAcrossKeys(t.Context(), b, func(i int) *wire.Op { return &ops[i] }, false)
	assert.Equal(t, "[[0 1 2]]", sequencesOf(b), "a single server has no slots")
}
