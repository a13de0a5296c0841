package redisbatch

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/resp"
)

func TestEveryKindOfOpHasAWholeRow(t *testing.T) {
	for kind := opNone + 1; kind < numKinds; kind++ {
		row := kinds[kind]
		assert.NotEmpty(t, row.name, kind)
		if !row.prebuilt {
			op := Op{kind: kind, key: "k", ttl: time.Second}
			assert.Equal(t, row.cheaper != 0, string(resp.CommandName(op.encode(nil))) == "eval", kind)
		}
		assert.Equal(t, row.atomic, row.decode == nil, kind)
		assert.Equal(t, row.writes, row.noEffect != nil, kind)
	}
}

func TestTTLsRoundUpToMilliseconds(t *testing.T) {
	for ttl, want := range map[time.Duration]int64{1: 1, time.Millisecond: 1, time.Millisecond + 1: 2, math.MaxInt64: 9223372036855} {
		assert.Equal(t, resp.AppendInt(nil, want), appendTTL(nil, ttl))
	}
}
