package wire

import (
	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A Kind is one of the things that an [Op] can do. The zero Kind is invalid.
type Kind uint8

// The kinds. From ReadCommand on, the constructor has encoded the op's Payload.
const (
	Get Kind = iota + 1
	GetWithTTL
	GetAndExpire
	Exists
	Put
	PutIfAbsent
	PutIfPresent
	PutIfEqual
	Delete
	DeleteIfEqual
	Expire
	Increment
	ReadCommand
	PrimaryCommand // a read that no replica may answer
	WriteCommand
	Script
	Eval
	EvalRO
	ReadAtomic
	WriteAtomic
	numKinds
)

// Traits are what is known of one kind of op, apart from how [Op.Append] writes it.
type Traits struct {
	Name        string
	Writes      bool   // it is sent at most once
	Repeatable  bool   // it is a write that does no harm if it runs twice
	SmallReply  bool   // it is a write whose reply is a few bytes
	Merged      string // the command that carries several on one slot, if they have no TTL
	PrimaryOnly bool   // it is a read that no replica may answer
	Opaque      bool   // it may touch keys of its slot that it has not declared
	UserScript  bool
	Atomic      bool

	// Variants can take the place of its EVAL. An op that has none runs no script.
	Variants Variant

	needsTTL    bool // a positive one
	stringsOnly bool // a key of another type is NotFound, as it is to MGET
	writesLast  bool // its script has changed nothing if it raises an error

	decode func(reply []resp.Value) Answer // of a reply that is no error
}

// Kinds has the traits of each kind. A value and its TTL always share a command.
// MSETEX would do that for a whole slot, but loses acknowledged writes during an
// atomic slot migration. Deletes are not merged, as the reply would be only a count.
var Kinds = [numKinds]Traits{
	Get:            {Name: "Get", Merged: "mget", stringsOnly: true, decode: decodeValue},
	GetWithTTL:     {Name: "GetWithTTL", Merged: "multi", Variants: dialect.Multi | dialect.EvalSHA, decode: decodeTTLAndValue},
	Exists:         {Name: "Exists", decode: decodeCount},
	ReadCommand:    {Name: "Command", Opaque: true, decode: decodeAny},
	PrimaryCommand: {Name: "Command", Opaque: true, PrimaryOnly: true, decode: decodeAny},
	EvalRO:         {Name: "EvalRO", UserScript: true, Variants: dialect.EvalSHARO, decode: decodeAny},
	ReadAtomic:     {Name: "Atomic", Opaque: true, Atomic: true, PrimaryOnly: true},

	GetAndExpire: {Name: "GetAndExpire", Writes: true, Repeatable: true, needsTTL: true, stringsOnly: true, decode: decodeValue},
	Put:          {Name: "Put", Writes: true, SmallReply: true, Repeatable: true, Merged: "mset", decode: decodeSet(Unexpected)},
	PutIfAbsent:  {Name: "PutIfAbsent", Writes: true, SmallReply: true, decode: decodeSet(Conflict)},
	PutIfPresent: {Name: "PutIfPresent", Writes: true, SmallReply: true, Repeatable: true, decode: decodeSet(NotFound)},
	Delete:       {Name: "Delete", Writes: true, SmallReply: true, Repeatable: true, decode: decodeCount},
	Expire:       {Name: "Expire", Writes: true, SmallReply: true, Repeatable: true, needsTTL: true, decode: decodeCount},
	Increment:    {Name: "Increment", Writes: true, SmallReply: true, Variants: dialect.IncrEx | dialect.EvalSHA, decode: decodeInteger},
	WriteCommand: {Name: "Command", Writes: true, Opaque: true, decode: decodeAny},
	Script:       {Name: "Script", Writes: true, UserScript: true, Variants: dialect.EvalSHA, decode: decodeAny},
	Eval:         {Name: "Eval", Writes: true, UserScript: true, Variants: dialect.EvalSHA, decode: decodeAny},
	WriteAtomic:  {Name: "Atomic", Writes: true, Opaque: true, Atomic: true},

	// SET IFEQ GET sends back what the key held, which can be large.
	PutIfEqual: {Name: "PutIfEqual", Writes: true, writesLast: true, Variants: dialect.SetIfEq | dialect.EvalSHA, decode: decodeCount},
	DeleteIfEqual: {
		Name: "DeleteIfEqual", Writes: true, SmallReply: true, writesLast: true, Variants: deleteIf | dialect.EvalSHA, decode: decodeCount,
	},
}
