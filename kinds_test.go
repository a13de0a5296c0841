package redisbatch

import (
	"bytes"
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
		// A kind that encode has no case for would be sent as a script.
		op := Op{kind: kind, ttl: time.Second, request: multiCommand, keyAt: int32(len(multiCommand)), extra: &opExtra{}}
		assert.Equal(t, row.cheaper != 0, bytes.HasPrefix(resp.CommandName(op.encode(nil)), []byte("eval")), kind)
		assert.Equal(t, row.atomic, row.decode == nil, kind)
		assert.Equal(t, row.writes, row.noEffect != nil, kind)
	}
}

func TestTTLsRoundUpToMilliseconds(t *testing.T) {
	for ttl, want := range map[time.Duration]int64{1: 1, time.Millisecond: 1, time.Millisecond + 1: 2, math.MaxInt64: 9223372036855} {
		assert.Equal(t, resp.AppendInt(nil, want), appendTTL(nil, ttl))
	}
}
