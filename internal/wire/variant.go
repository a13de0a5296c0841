package wire

import (
	"math/bits"
	"slices"
	"strings"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A Variant is one of the ways to send an op that runs a script. EVAL works everywhere,
// and is variant 0. Each of the others is named by the feature that it needs, and
// costs a server half as much or less.
//
// A node may refuse a variant at any time: it loses its scripts, or the ACL changes. The op
// is then sent again with EVAL. That is possible only if no later write to its key has run,
// so a variant is used only where the later writes would be refused with it.
type Variant = dialect.Feature

const (
	byDigest = dialect.EvalSHA | dialect.EvalSHARO
	deleteIf = dialect.DelEx | dialect.DelIfEq

	// maxEcho is the longest old value for SET IFEQ GET, which sends it back.
	maxEcho = 4 << 10

	// maxRepeated is how many scripts of one sequence are repeated by their digests. It is far
	// below the 500 after which a server evicts a script.
	maxRepeated = 16
)

// Variants returns those that op has beside EVAL, or 0 if it runs no script.
func (op *Op) Variants() Variant {
	switch {
	case op.Kind == Increment && op.TTL == 0:
		return 0 // It is a plain INCRBY.
	case op.Kind == PutIfEqual && len(op.Old) > maxEcho:
		return dialect.EvalSHA
	}
	return Kinds[op.Kind].Variants
}

// Pausable reports whether a server that pauses writes may hold op, a read in the given variant, too.
func (op *Op) Pausable(as Variant) bool {
	return (op.Kind == GetWithTTL && as != dialect.Multi) || op.Kind == ReadAtomic || strings.EqualFold(op.text, "pfcount")
}

// A Choice is one command of a pipeline, and the variant in which it is sent.
type Choice struct {
	Op      *Op
	Follows bool    // it must take effect after the one before it
	As      Variant // first all that may be used, and then the one that Choose has picked
}

// Choose picks the cheapest variant that is safe for each op of a pipeline.
func Choose(pipeline []Choice) {
	for len(pipeline) > 0 {
		end := 1
		for end < len(pipeline) && pipeline[end].Follows {
			end++
		}
		chooseInSequence(pipeline[:end])
		pipeline = pipeline[end:]
	}
}

func chooseInSequence(sequence []Choice) {
	// A digest may go ahead of a write only if the sequence itself has just sent the script.
	// Otherwise the node may lack it, and get it from another client between the two.
	lastWrite := len(sequence) - 1
	for lastWrite > 0 && !Kinds[sequence[lastWrite].Op.Kind].Writes {
		lastWrite--
	}
	var sent []dialect.Script
	lastNew := -1
	for i, choice := range sequence[:lastWrite] {
		if script := choice.Op.script(); choice.Op.Variants() != 0 && !slices.Contains(sent, script) {
			sent = append(sent[:min(len(sent), maxRepeated-1)], script)
			lastNew = i
		}
	}

	later := ^Variant(0) // the variant that all the later writes have
	for i := len(sequence) - 1; i >= 0; i-- {
		choice := &sequence[i]
		usable := choice.As & choice.Op.Variants() & later
		if i <= lastNew {
			usable &^= byDigest
		}
		choice.As = Variant(1 << bits.Len8(uint8(usable)) >> 1)
		if Kinds[choice.Op.Kind].Writes {
			later = choice.As
		}
	}
}

// An Encoder writes the ops of one pipeline in their variants.
type Encoder struct {
	Node    *dialect.Dialect
	Offered dialect.Feature
	Replica bool

	// The latest script is kept, so that a run of ops takes the node's lock once.
	script dialect.Script
	loaded dialect.Loaded
}

// Append appends op, and returns how many commands that took and the variant that it has
// used: a script's first run on a node is EVAL.
//
// If a server refuses MULTI, it runs the commands that follow one by one. So until the node is
// known to allow MULTI, an Atomic is sent as an empty transaction, in the variant Transaction.
func (e *Encoder) Append(request []byte, op *Op, as Variant) (_ []byte, commands int, _ Variant) {
	switch {
	case Kinds[op.Kind].Atomic && e.Offered&dialect.Transaction == 0:
		return append(append(request, multiCommand...), execCommand...), 2, dialect.Transaction
	case op.Variants() == 0:
		request, commands = op.Append(request)
		return request, commands, 0
	case as == dialect.SetIfEq:
		request = resp.AppendArg(append(op.beginSet(request, 3), argIfEq...), op.Old)
		return append(request, argGet...), 1, as
	case as == dialect.IncrEx:
		request = resp.AppendInt(resp.AppendArg(begin(request, "increx", op.Key, 5), "byint"), op.By)
		return resp.AppendArg(appendExpiry(request, op.TTL), "enx"), 1, as
	case as&deleteIf != 0: // They answer 0 for a missing key and for another value alike.
		request = begin(append(request, multiCommand...), "exists", op.Key, 0)
		if as == dialect.DelEx {
			request = resp.AppendArg(begin(request, "delex", op.Key, 2), "ifeq")
		} else {
			request = begin(request, "delifeq", op.Key, 1)
		}
		return append(resp.AppendArg(request, op.Old), execCommand...), 4, as
	}

	script := op.script()
	script.OnReplica = e.Replica && script.Wrapped
	sent := true
	if script != e.script {
		e.script = script
		e.loaded, sent = e.Node.Load(script, text)
	}
	if as == 0 || !sent {
		return op.appendScript(request, "eval", e.loaded.Text), 1, 0
	}
	return op.appendScript(request, "evalsha", e.loaded.Digest), 1, as
}

// AppendMulti appends the GetWithTTL of keys, which share a slot, as one transaction.
func AppendMulti(request []byte, keys []string) (_ []byte, commands int) {
	request = resp.AppendArg(resp.AppendArray(append(request, multiCommand...), 1+len(keys)), "mget")
	for _, key := range keys {
		request = resp.AppendArg(request, key)
	}
	for _, key := range keys {
		request = begin(request, "pttl", key, 0)
	}
	return append(request, execCommand...), len(keys) + 3
}
