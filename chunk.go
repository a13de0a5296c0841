package redisbatch

import (
	"bytes"
	"slices"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/plan"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// A chunk is one pipeline of a call, with what the call must remember in order to match
// its replies. Its request is a copy, so the call can return while a lane still holds it.
type chunk struct {
	plan.Chunk

	items    []int // in the order of the commands
	spans    []span
	probes   []dialect.Probe // which follow the items
	switched bool            // the first and last commands set the connection's mode
	bySlot   bool            // only keys of one slot were merged
	name     []byte          // that all its commands have; noted only for a hook

	rival *chunk // its hedge, or the chunk that it hedges, while both are under way
}

// A span is the items that one command or one transaction carries.
type span struct {
	items int32
	as    wire.Variant
}

var (
	askingCommand    = resp.AppendCommand(nil, "asking")
	readOnlyCommand  = resp.AppendCommand(nil, "readonly")
	readWriteCommand = resp.AppendCommand(nil, "readwrite")
)

// encode writes the commands of groups, straight into the bytes that are sent.
// readOnlyConns says that the connections are in READONLY mode to begin with.
func (k *chunk) encode(l *ledger, groups []plan.Group, readOnlyConns, noteName bool) {
	size := k.Bytes + len(groups)*wire.CommandOverhead
	for g := 0; l.variants && g < len(groups); g++ { // Bytes counts a script's source, but a digest mostly takes its place.
		size -= len(l.in.at(groups[g].Head).Source())
	}
	k.Request = slices.Grow(k.Request, size)
	k.items = slices.Grow(k.items, len(groups))
	k.spans = slices.Grow(k.spans, len(groups))
	k.bySlot = l.hashed
	k.SmallReplies = true

	// A replica answers only on a READONLY connection. On such a connection, a
	// primary that has just been demoted would go on answering reads.
	before := readOnlyCommand
	after := readWriteCommand
	if readOnlyConns {
		before, after = after, before
	}
	if k.switched = (k.Role == plan.AsReplica) != readOnlyConns; k.switched {
		k.add(before)
	}

	var untested dialect.Feature
	var choices []wire.Choice
	encoder := wire.Encoder{Node: &k.Node.Dialect, Replica: k.Role == plan.AsReplica}
	if l.variants || l.atomics {
		encoder.Offered, untested = encoder.Node.Known()
	}
	if l.variants || (l.atomics && encoder.Offered&dialect.Transaction == 0) {
		choices = chooseVariants(l, groups, encoder.Offered)
	}
	for g := 0; g < len(groups); g++ {
		members := &groups[g].Queue
		traits := l.traits(members.Head)
		k.Writes = k.Writes || traits.Writes
		k.SmallReplies = k.SmallReplies && traits.SmallReply
		if l.Items[members.Head].Asking {
			k.add(askingCommand)
		}
		start := len(k.Request)
		switch {
		case choices != nil && (traits.Variants != 0 || traits.Atomic):
			k.encodeVariant(l, members, &encoder, choices[g].As)
		case members.Len > 1:
			k.encodeMerged(l, members, traits)
		default:
			op := l.in.at(members.Head)
			var commands int
			k.Request, commands = op.Append(k.Request)
			k.Pausable = k.Pausable || ((traits.Opaque || traits.Atomic) && op.Pausable(0))
			k.items = append(k.items, members.Head)
			k.addSpan(1, 0, commands)
		}
		if noteName {
			k.noteName(resp.CommandName(k.Request[start:]))
		}
		// An Atomic that has only asked about MULTI is still to run, so what follows it must wait.
		for traits.Atomic && encoder.Offered&dialect.Transaction == 0 && g+1 < len(groups) && choices[g+1].Follows {
			g++
		}
	}
	for _, choice := range choices {
		k.addProbes(choice.Op.Variants()&untested, choice.Op.Key)
		untested &^= choice.Op.Variants()
	}
	if k.switched {
		k.add(after)
	}
	k.Items = len(k.items)
	k.Values = slices.Grow(k.Values, k.Commands)
}

// chooseVariants returns a choice for each of groups.
func chooseVariants(l *ledger, groups []plan.Group, offered dialect.Feature) []wire.Choice {
	choices := make([]wire.Choice, len(groups))
	for g := range groups {
		i := groups[g].Head
		choices[g] = wire.Choice{Op: l.in.at(i), Follows: g > 0 && i != 0 && l.Successor(groups[g-1].Head) == i}
		if !l.Items[i].EvalOnly {
			choices[g].As = offered
		}
	}
	wire.Choose(choices)
	return choices
}

func (k *chunk) add(command []byte) {
	k.Request = append(k.Request, command...)
	k.Commands++
}

func (k *chunk) addSpan(items int, as wire.Variant, commands int) {
	k.spans = append(k.spans, span{int32(items), as})
	k.Commands += commands
}

// encodeMerged writes members as an MGET or MSET.
func (k *chunk) encodeMerged(l *ledger, members *plan.Queue, traits *wire.Traits) {
	k.addSpan(members.Len, 0, 1)
	args := members.Len
	if traits.Writes {
		args *= 2
	}
	request := resp.AppendArg(resp.AppendArray(k.Request, 1+args), traits.Merged)
	for members.Len > 0 {
		i := l.Pop(members)
		k.items = append(k.items, i)
		request = resp.AppendArg(request, l.in.key(i))
		if traits.Writes {
			request = resp.AppendArg(request, l.in.at(i).Payload)
		}
	}
	k.Request = request
}

// encodeVariant writes members in the variant that was chosen for the first. They share
// a transaction only if they are known to share a slot: one address may be a proxy's.
func (k *chunk) encodeVariant(l *ledger, members *plan.Queue, encoder *wire.Encoder, chosen wire.Variant) {
	keys := make([]string, 0, 8)
	for members.Len > 0 {
		i := l.Pop(members)
		op := l.in.at(i)
		k.items = append(k.items, i)
		k.Pausable = k.Pausable || op.Pausable(chosen)
		var commands int
		if chosen != dialect.Multi {
			var as wire.Variant
			k.Request, commands, as = encoder.Append(k.Request, op, chosen)
			k.addSpan(1, as, commands)
		} else if keys = append(keys, op.Key); members.Len == 0 || !l.hashed {
			k.Request, commands = wire.AppendMulti(k.Request, keys)
			k.addSpan(len(keys), chosen, commands)
			keys = keys[:0]
		}
	}
}

// addProbes asks about each of the features, behind an op on key that could have used it.
func (k *chunk) addProbes(features dialect.Feature, key string) {
	for ; features != 0; features &= features - 1 {
		probe := dialect.Probe{Feature: features & -features}
		k.Request, probe.Commands = dialect.AppendProbe(k.Request, probe.Feature, key)
		k.probes = append(k.probes, probe)
		k.Commands += probe.Commands
		k.Pausable = k.Pausable || probe.Feature == dialect.EvalSHA
	}
}

func (k *chunk) noteName(name []byte) {
	if k.name == nil {
		k.name = name
	} else if !bytes.Equal(k.name, name) {
		k.name = name[:0]
	}
}

// endRace decides between k, which is back, and its rival. One that has all its replies
// wins, and one that has failed leaves the items to the other. The loser is back
// afterwards, and has no items.
func (k *chunk) endRace() {
	rival := k.rival
	if k.Outcome == lane.Answered {
		rival.Node.Withdraw(&rival.Chunk.Chunk)
	}
	loser := k
	if rival.Back() && rival.Answered*k.Commands <= k.Answered*rival.Commands {
		loser = rival
	}
	k.rival = nil
	rival.rival = nil
	loser.items = loser.items[:0]
	loser.spans = loser.spans[:0]
	loser.probes = nil
}
