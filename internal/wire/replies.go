package wire

import (
	"bytes"
	"slices"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// Replies reads the replies to a pipeline, in the order of its commands.
type Replies struct {
	Values   []resp.Value // those that have not been read
	Answered int          // how many of the commands have a whole reply
	Read     int          // how many have been read, or found to have none
}

// Next returns the reply to the next command, or nil if it has none.
func (r *Replies) Next() (reply []resp.Value) {
	if r.Read++; r.Read > r.Answered {
		return nil
	}
	if r.Values[0].Len == 0 {
		reply = r.Values[:1]
		r.Values = r.Values[1:]
	} else {
		reply, r.Values = resp.Cut(r.Values)
	}
	return reply
}

// A Transaction is what became of a MULTI, its commands and its EXEC. With neither Replies nor
// a Refusal, the reply to EXEC is lost. With both, MULTI was refused and the commands ran one by one.
type Transaction struct {
	Replies    []resp.Value // to the commands, one after the other, if they had their chance to run
	Refusal    []resp.Value // the error that says most
	Discarded  bool         // the server says that nothing ran
	Unexpected bool         // the reply to EXEC does not fit
}

// NextTransaction reads a MULTI, so many commands and an EXEC.
func (r *Replies) NextTransaction(commands int) Transaction {
	multi := r.Next()
	replies := r.Values
	var refusal []resp.Value
	for range commands {
		if queued := r.Next(); refusal == nil && queued != nil && queued[0].Kind == resp.Error {
			refusal = queued
		}
	}
	replies = replies[:len(replies)-len(r.Values)]
	exec := r.Next()
	switch {
	case exec == nil:
		return Transaction{}
	case multi[0].Kind == resp.Error:
		return Transaction{Replies: replies, Refusal: multi}
	case exec[0].Kind != resp.Error:
		return Transaction{Replies: exec[1:], Unexpected: int(exec[0].Len) != commands}
	}
	discarded := bytes.HasPrefix(exec[0].Data, []byte("EXECABORT"))
	if refusal == nil || !discarded {
		exec[0].Data = bytes.TrimPrefix(exec[0].Data, []byte("EXECABORT Transaction discarded because of: "))
		refusal = exec
	}
	return Transaction{Refusal: refusal, Discarded: discarded}
}

// NextVariant is Next for so many ops that were sent together in a variant. For a transaction,
// it returns the replies of the commands inside, or else an error, and ok says whether they fit.
func (r *Replies) NextVariant(as Variant, ops int) (reply []resp.Value, ok bool) {
	if as&(dialect.Multi|deleteIf) == 0 {
		return r.Next(), true
	}
	t := r.NextTransaction(1 + ops)
	// A delete that has run outside the transaction counts all the same.
	if as&deleteIf != 0 && len(t.Replies) == 2 && string(t.Replies[1].Data) != "0" {
		return t.Replies[1:], !t.Unexpected
	}
	if t.Refusal != nil {
		return t.Refusal, true
	}
	if n := slices.IndexFunc(t.Replies, func(v resp.Value) bool { return v.Kind == resp.Error }); n >= 0 {
		t.Replies = t.Replies[n : n+1]
	}
	return t.Replies, !t.Unexpected
}
