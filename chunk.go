package redisbatch

import (
	"bytes"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A chunk is a lane's chunk and what its call must remember in order to settle it.
// Its request is a copy, so the call can return while a lane still holds it.
type chunk struct {
	lane.Chunk
	node    *topology.Node
	route   int
	role    role
	attempt int
	bytes   int // of keys and values

	items   []int // in the order of the commands
	groups  []span
	probes  []probe // which follow the items
	wrapped bool    // the first and last commands set the connection's mode
	name    []byte  // that all its commands have; noted only for a hook

	translated [3]resp.Value // scratch space for translate

	hedge hedge
}

// A span is the items that one command or one transaction carries.
type span struct {
	items    int32
	spelling spelling
}

var (
	askingCommand    = resp.AppendCommand(nil, "asking")
	readOnlyCommand  = resp.AppendCommand(nil, "readonly")
	readWriteCommand = resp.AppendCommand(nil, "readwrite")
	multiCommand     = resp.AppendCommand(nil, "multi")
	execCommand      = resp.AppendCommand(nil, "exec")
)

// encode writes the commands of groups, straight into the bytes that are sent.
// readOnlyConns says that the connections are in READONLY mode to begin with.
func (k *chunk) encode(l *ledger, groups []group, readOnlyConns, noteName bool) {
	// A replica answers only on a READONLY connection. On such a connection, a
	// primary that has just been demoted would go on answering reads.
	before, after := readOnlyCommand, readWriteCommand
	if readOnlyConns {
		before, after = after, before
	}
	if k.wrapped = (k.role == asReplica) != readOnlyConns; k.wrapped {
		k.add(before)
	}
	s := speller{node: &k.node.Dialect}
	if l.scripts {
		s.offered, s.untested = s.node.Known()
		s.choose(l, groups)
	}
	for g := range groups {
		members := &groups[g].items
		first := &l.items[members.head]
		row := &kinds[first.kind]
		k.Writes = k.Writes || row.writes
		if first.asking {
			k.add(askingCommand)
		}
		start := len(k.Request)
		switch {
		case first.kind == opEvalRO && k.role == asReplica:
			op := l.in.at(members.head)
			k.items, k.groups = append(k.items, members.head), append(k.groups, span{items: 1})
			k.Request, k.Commands = appendScript(k.Request, op, "eval", nilUnlessKeysExist(op.source())), k.Commands+1
		case row.cheaper != 0 && l.in.at(members.head).cheaper() != 0:
			k.encodeSpelled(l, members, &s)
		case members.len > 1:
			k.encodeGroup(l, members, row)
		default:
			k.items, k.groups = append(k.items, members.head), append(k.groups, span{items: 1})
			k.encodeOp(l.in.at(members.head), row)
		}
		if noteName {
			k.noteName(resp.CommandName(k.Request[start:]), g == 0)
		}
	}
	if l.scripts {
		k.appendProbes(l, s.untested)
	}
	if k.wrapped {
		k.add(after)
	}
	k.Items = len(k.items)
}

func (k *chunk) add(command []byte) {
	k.Request = append(k.Request, command...)
	k.Commands++
}

func (k *chunk) encodeOp(op *Op, row *kindRow) {
	k.Request = op.encode(k.Request)
	k.Commands++
	if row.atomic {
		parts, _ := op.parts()
		k.Commands += len(parts) + 1
	}
}

func (k *chunk) encodeGroup(l *ledger, members *queue, row *kindRow) {
	k.groups = append(k.groups, span{items: int32(members.len)})
	args := members.len
	if row.writes {
		args *= 2
	}
	request := resp.AppendArg(resp.AppendArray(k.Request, 1+args), row.group)
	for members.len > 0 {
		i := l.pop(members)
		k.items = append(k.items, i)
		request = resp.AppendArg(request, l.in.key(i))
		if row.writes {
			request = resp.AppendArg(request, l.in.at(i).value)
		}
	}
	k.Request = request
	k.Commands++
}

// encodeSpelled writes members in the spelling that was chosen for the first. They share
// a transaction only if they are known to share a slot: one address may be a proxy's.
func (k *chunk) encodeSpelled(l *ledger, members *queue, s *speller) {
	for chosen := l.items[members.head].spelling; members.len > 0; {
		var commands int
		start, as := len(k.items), chosen
		k.items = append(k.items, l.pop(members))
		if as == dialect.Multi {
			for l.hashed && members.len > 0 {
				k.items = append(k.items, l.pop(members))
			}
			k.Request, commands = appendMulti(k.Request, &l.in, k.items[start:])
		} else {
			k.Request, commands, as = s.append(k.Request, l.in.at(k.items[start]), as)
		}
		k.groups, k.Commands = append(k.groups, span{int32(len(k.items) - start), as}), k.Commands+commands
	}
}

func (k *chunk) noteName(name []byte, first bool) {
	if first {
		k.name = name
	} else if !bytes.Equal(k.name, name) {
		k.name = nil
	}
}
