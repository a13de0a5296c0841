package wire

import (
	"iter"

	"github.com/redisbatch/redisbatch/internal/resp"
)

var (
	errEmptyAtomic  = Invalid("an Atomic is empty: it has no ops")
	errNestedAtomic = Invalid("an Atomic is nested in another")
	errAtomicKeys   = Invalid("the keys of an Atomic are in several slots: give them one hash tag")

	multiCommand = resp.AppendCommand(nil, "multi")
	execCommand  = resp.AppendCommand(nil, "exec")
)

// restoreSlot goes between a script and a later plain write in one transaction, and its reply
// is ignored. After a script without a shebang, Valkey 9.1 forgets which slot the transaction is
// on, and an atomic migration then loses the write. A script with a shebang that reads the key
// has it remember. It tries several commands, because the user may not be allowed the first.
const restoreSlot = "#!lua flags=no-writes\nfor _,c in ipairs{'EXISTS','PTTL','TYPE','MGET','GET'} do " +
	"local r=redis.pcall(c,KEYS[1]) if type(r)~='table' or not r.err then return end end"

// An AtomicBuilder makes an Atomic without a copy of its parts. Pass each part to Measure,
// then each to Add, and take the Op.
//
// The Op's Payload begins with the kind of each command between MULTI and EXEC, which saves
// an allocation. The kind of restoreSlot is 0.
type AtomicBuilder struct {
	op          Op
	extra       extra
	size        int
	added       int // commands
	afterScript bool
}

// Measure checks part, and counts what it needs.
func (b *AtomicBuilder) Measure(part *Op) {
	if b.op.Kind == 0 {
		b.op.Kind = ReadAtomic
		b.op.Key = part.Key
	}
	size, err := part.Check()
	switch {
	case Kinds[part.Kind].Atomic:
		err = errNestedAtomic
	case size > maxRequest-b.size:
		err = errHugeRequest
	case Kinds[part.Kind].Writes:
		b.op.Kind = WriteAtomic
	}
	if b.extra.err == nil {
		b.extra.err = err
	}
	if b.extra.err != nil {
		return
	}
	if part.CheckSlots() != nil || (part.Key != b.op.Key && Slot(part.Key) != Slot(b.op.Key)) {
		b.extra.notOneSlot = errAtomicKeys
	}
	if Kinds[part.Kind].UserScript {
		b.extra.sources = append(b.extra.sources, part.text)
		size += len(wrapperHead + wrapperTail)
	}
	for key := range part.Keys {
		if key != b.op.Key {
			b.extra.moreKeys = append(b.extra.moreKeys, key)
		}
	}
	b.size += size + CommandOverhead/2
	b.op.split++
	if b.needsRestore(part) {
		b.op.split++
	}
}

// needsRestore reports whether restoreSlot goes ahead of part, which comes next.
func (b *AtomicBuilder) needsRestore(part *Op) bool {
	scripted := part.Variants() != 0
	needed := b.afterScript && !scripted && Kinds[part.Kind].Writes
	b.afterScript = scripted || (b.afterScript && !needed)
	return needed
}

// Add encodes part.
func (b *AtomicBuilder) Add(part *Op) {
	if b.extra.err != nil {
		return
	}
	op := &b.op
	if op.Payload == nil {
		op.Payload = append(make([]byte, op.split, int(op.split)+b.size+CommandOverhead/2), multiCommand...)
		b.afterScript = false
	}
	if b.needsRestore(part) {
		op.Payload = beginScript(op.Payload, "eval", restoreSlot, part.Key, 0)
		b.added++
	}
	op.Payload, _ = part.Append(op.Payload)
	op.Payload[b.added] = byte(part.Kind)
	b.added++
}

// Op returns the Atomic.
func (b *AtomicBuilder) Op() Op {
	if b.op.Kind == 0 {
		return Op{Kind: ReadAtomic}.refused(errEmptyAtomic)
	}
	if b.extra.err != nil || b.extra.moreKeys != nil || b.extra.sources != nil {
		b.op.extra = new(b.extra)
	}
	b.op.Payload = append(b.op.Payload, execCommand...)
	return b.op
}

// A Part is what is remembered of one op of an Atomic.
type Part struct {
	Kind   Kind
	Source string // as [Op.Source] gives it
}

// Commands returns how many commands an Atomic has between MULTI and EXEC.
func (op *Op) Commands() int { return int(op.split) }

// Parts yields the parts of an Atomic, each with its reply. replies are to its commands.
func (op *Op) Parts(replies []resp.Value) iter.Seq2[Part, []resp.Value] {
	return func(yield func(Part, []resp.Value) bool) {
		scripts := 0
		for _, kind := range op.Payload[:op.split] {
			var reply []resp.Value
			if len(replies) > 0 {
				reply, replies = resp.Cut(replies)
			}
			part := Part{Kind: Kind(kind)}
			if Kinds[kind].UserScript {
				part.Source = op.extra.sources[scripts]
				scripts++
			}
			if kind != 0 && !yield(part, reply) {
				return
			}
		}
	}
}
