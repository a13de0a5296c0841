package goredis

import (
	"fmt"

	"github.com/redis/go-redis/v9"
)

// A command is one command of a run, as a redis.Cmder.
type command struct {
	*redis.RawWriteToCmd
	run          *run
	args         []any
	request, nth int32 // its request in the pipeline, and its place in that
}

// Args is the last moment before the command is written. A command cannot be
// taken out of a pipeline, so one that must not be sent turns into a PING: its
// call has reported it unsent, or a hook is running a failed pipeline again. It
// keeps its other args for the hooks that index them, which a server at worst
// answers with an error.
//
// A hook that merely reads Args can turn a Failed into an Unknown, never the
// other way.
func (c *command) Args() []any {
	if c.run.release(c) {
		return c.args
	}
	return append([]any{"ping"}, c.args[1:]...)
}

func (c *command) SetErr(err error) { c.run.endReply(err) }

func (c *command) Name() string {
	name, _ := c.args[0].(string)
	return name
}

func (c *command) FullName() string { return c.Name() }

// String gives the name and the key, as far as there is one, and never a value.
func (c *command) String() string {
	if key := keyOf(c.args); key != nil {
		return fmt.Sprint(c.Name(), " ", key)
	}
	return c.Name()
}

// keyOf returns the first key of a command, or nil.
func keyOf(args []any) any {
	at := 1
	switch args[0] {
	case "eval", "eval_ro", "evalsha", "evalsha_ro":
		at = 3
	}
	if at < len(args) {
		return args[at]
	}
	return nil
}
