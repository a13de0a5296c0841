package track

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A conn is a socket on which pushes arrive at any time, and one command at a
// time is asked. A reply is handed over only after the pushes before it have been
// handled. It sets no deadlines, which a user's Dialer need not support.
type conn struct {
	socket  net.Conn
	ctx     context.Context // Its cause is why the conn has ended.
	fail    context.CancelCauseFunc
	replies chan []resp.Value
}

// openConn starts the goroutine that reads from socket, as one of running.
func openConn(ctx context.Context, running *sync.WaitGroup, socket net.Conn, onPush func([]resp.Value)) *conn {
	c := &conn{socket: socket, replies: make(chan []resp.Value, 1)}
	c.ctx, c.fail = context.WithCancelCause(ctx)
	context.AfterFunc(c.ctx, func() { _ = callback.Protect(socket.Close) })
	running.Go(func() { callback.Run(func() error { return c.read(onPush) }, c.fail) })
	return c
}

func (c *conn) read(onPush func([]resp.Value)) error {
	decoder := resp.Decoder{Pushes: resp.KeepPushes}
	buffer := make([]byte, 16<<10)
	var values []resp.Value
	for {
		n, readErr := c.socket.Read(buffer)
		for rest := buffer[:n]; len(rest) > 0; {
			var used, complete int
			var err error
			if values, used, complete, err = decoder.Decode(values, rest, 1); err != nil {
				return err
			}
			rest = rest[used:]
			if complete == 0 {
				continue
			}
			if values[0].Kind == resp.Push {
				onPush(values)
			} else {
				select {
				case c.replies <- values:
				default:
					return resp.ErrProtocol // No command asked for it.
				}
			}
			values = nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

// ask returns the reply to a command, followed by its elements. An error reply is an
// error, and an error begins with the command's first two words.
func (c *conn) ask(command ...string) ([]resp.Value, error) {
	timeout := time.AfterFunc(replyTimeout, func() { c.fail(errSilent) })
	defer timeout.Stop()
	_, err := c.socket.Write(resp.AppendCommand(nil, command...))
	if err != nil {
		c.fail(err)
	}
	select {
	case reply := <-c.replies:
		if reply[0].Kind != resp.Error {
			return reply, nil
		}
		err = errorreply.New(string(reply[0].Data))
	case <-c.ctx.Done():
		err = context.Cause(c.ctx)
	}
	return nil, fmt.Errorf("%s: %w", strings.ToUpper(command[0]+" "+command[1]), err)
}

// checkPrimary asks for the server's role with HELLO, which every user may send.
func (c *conn) checkPrimary() error {
	reply, err := c.ask("hello", "3")
	for i := 1; i+1 < len(reply); i++ {
		if string(reply[i].Data) == "role" && string(reply[i+1].Data) == "replica" {
			return errReplica
		}
	}
	return err
}
