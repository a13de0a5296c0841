package wire

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// repliesOf decodes replies that have a space in place of each CRLF.
func repliesOf(t *testing.T, text string) *Replies {
	values, _, answered, err := new(resp.Decoder).Decode(nil, []byte(strings.NewReplacer(" ", "\r\n", "~", " ").Replace(text+" ")), 100)
	require.NoError(t, err)
	return &Replies{Values: values, Answered: answered}
}

func TestEveryKindCanBeSentAndDecoded(t *testing.T) {
	for kind := Get; kind < numKinds; kind++ {
		traits := Kinds[kind]
		assert.NotEmpty(t, traits.Name, kind)
		// A kind that Append has no case for would be sent as a script.
		op := Op{Kind: kind, TTL: time.Second, Payload: multiCommand}
		if !traits.Atomic {
			op.split = int32(len(multiCommand))
		}
		request, _ := op.Append(nil)
		assert.Equal(t, traits.Variants != 0, bytes.HasPrefix(resp.CommandName(request), []byte("eval")), kind)
		assert.Equal(t, traits.Atomic, traits.decode == nil, kind)
	}
}

func TestTTLsRoundUpToMilliseconds(t *testing.T) {
	for ttl, want := range map[time.Duration]int64{1: 1, time.Millisecond: 1, time.Millisecond + 1: 2, math.MaxInt64: 9223372036855} {
		assert.Equal(t, resp.AppendInt(nil, want), appendTTL(nil, ttl))
	}
}

func TestACommandKnowsEachOfItsKeys(t *testing.T) {
	for command, want := range map[string]string{
		"DEL a b c": "a b c", "LMOVE a b LEFT RIGHT": "a b", "MSET a 1 b 2": "a b", "ZUNIONSTORE a 2 b c WEIGHTS 1 2": "a b c",
		"SORT a LIMIT 0 1": "a", "GEORADIUS a 1 2 3 km storedist b": "a b", "HSET a b c": "a", "ZDIFFSTORE a x b": "a",
	} {
		words := strings.Fields(command)
		op := NewCommand(words[0], words[1], []any{words[2:]})
		assert.Equal(t, strings.Fields(want), slices.Collect(op.Keys), command)
	}
}

func TestWhichRepliesOfAReplicaNeedThePrimary(t *testing.T) {
	for reply, want := range map[string]bool{
		"_": true, "*0": true, ":0": true, ":-1": true, ":-2": true, "+none": true, "$0 ": true, "*2 _ _": true, "*2 :-2 :-2": true, "*1 *0": true,
		":1": false, "$1 0": false, "$4 none": false, "+string": false, "*2 _ $1 a": false, "*2 :0 :1": false,
	} {
		assert.Equal(t, want, LooksMissing(repliesOf(t, reply).Next()), reply)
	}
}

func TestWhatATransactionsRepliesMean(t *testing.T) {
	type meaning struct {
		replies               int
		refusal               string
		discarded, unexpected bool
	}
	for replies, want := range map[string]meaning{
		"+OK +QUEUED +QUEUED *2 :1 -ERR":                                       {replies: 2},
		"+OK +QUEUED +QUEUED":                                                  {},
		"+OK +QUEUED +QUEUED *1 :1":                                            {replies: 1, unexpected: true},
		"+OK -MOVED -ERR -EXECABORT":                                           {refusal: "MOVED", discarded: true},
		"+OK +QUEUED +QUEUED -TRYAGAIN":                                        {refusal: "TRYAGAIN"},
		"+OK -OOM +QUEUED -upstream~failure":                                   {refusal: "upstream failure"},
		"-NOPERM :1 :2 -ERR~EXEC~without~MULTI":                                {replies: 2, refusal: "NOPERM"},
		"+OK +QUEUED +QUEUED -EXECABORT~Transaction~discarded~because~of:~OOM": {refusal: "OOM", discarded: true},
	} {
		r := repliesOf(t, replies)
		transaction := r.NextTransaction(2)
		got := meaning{replies: len(transaction.Replies), discarded: transaction.Discarded, unexpected: transaction.Unexpected}
		if transaction.Refusal != nil {
			got.refusal = string(transaction.Refusal[0].Data)
		}
		assert.Equal(t, want, got, replies)
		assert.Equal(t, 4, r.Read)
	}
}

// In a sequence, a capital is a script, i an Increment with a TTL, p a Put and g a Get. In
// the choices, s is EVALSHA, n a native command and a dot the plain form.
func TestAVariantGoesOnlyWhereNoLaterWriteCanOvertakeIt(t *testing.T) {
	for _, c := range []struct{ sequence, want string }{
		{"A", "s"}, {"Ag", "s."}, {"Ap", ".."}, {"pA", ".s"}, {"AB", ".s"}, {"AAA", ".ss"}, {"AgAgAg", "..s.s."}, {"AAAp", "...."},
		{"AApAA", "...ss"}, {"AABAB", "...ss"}, {"iii", "nnn"}, {"iip", "..."}, {"Aii", ".nn"}, {"iiA", ".ss"},
		{"ABCDEFGHIJKLMNOPQRPP", "...................s"},
	} {
		pipeline := make([]Choice, len(c.sequence))
		for i, letter := range c.sequence {
			op, ok := map[rune]Op{'i': {Kind: Increment, TTL: 1}, 'p': {Kind: Put}, 'g': {Kind: Get}}[letter]
			if !ok {
				op = NewScript(Script, string(letter), []string{"k"}, nil)
			}
			pipeline[i] = Choice{Op: &op, Follows: i > 0, As: dialect.EvalSHA | dialect.IncrEx}
		}
		Choose(pipeline)
		var got string
		for _, choice := range pipeline {
			got += map[Variant]string{0: ".", dialect.EvalSHA: "s", dialect.IncrEx: "n"}[choice.As]
		}
		assert.Equal(t, c.want, got, c.sequence)
	}
}
