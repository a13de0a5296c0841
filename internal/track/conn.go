package track

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A conn is a socket on which pushes arrive at any time, and one command at a
// time is asked. A reply is handed over only after the pushes before it have been
// handled. It sets no deadlines, which a user's Dialer need not support.
type conn struct {
	socket  net.Conn
	ctx     context.Context // its cause is why the conn has ended
	fail    context.CancelCauseFunc
	replies chan []resp.Value
}

// openConn starts the goroutine that reads from socket, as one of running.
func openConn(ctx context.Context, running *sync.WaitGroup, socket net.Conn, onPush func([]resp.Value)) *conn {
	c := &conn{socket: socket, replies: make(chan []resp.Value, 1)}
	c.ctx, c.fail = context.WithCancelCause(ctx)
	context.AfterFunc(c.ctx, func() { _ = lane.Protect(socket.Close) })
	running.Go(func() {
		defer c.fail(errExited)
		c.fail(lane.Protect(func() error { return c.read(onPush) }))
	})
	return c
}

func (c *conn) read(onPush func([]resp.Value)) error {
	decoder, buffer := resp.Decoder{Pushes: resp.KeepPushes}, make([]byte, 16<<10)
	var values []resp.Value
	for {
		n, readErr := c.socket.Read(buffer)
		for rest := buffer[:n]; len(rest) > 0; {
			var used, complete int
			var err error
			if values, used, complete, err = decoder.Decode(values, rest, 1); err != nil {
				return err
			}
			if rest = rest[used:]; complete == 0 {
				continue
			}
			if values[0].Kind == resp.Push {
				onPush(values)
			} else {
				select {
				case c.replies <- values:
				default:
					return resp.ErrProtocol // a reply to no command
				}
			}
			values = nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

// ask returns the reply to a command, followed by its elements. An error reply is an error.
func (c *conn) ask(command ...string) ([]resp.Value, error) {
	timeout := time.AfterFunc(replyTimeout, func() { c.fail(errSilent) })
	defer timeout.Stop()
	if _, err := c.socket.Write(resp.AppendCommand(nil, command...)); err != nil {
		c.fail(err)
	}
	select {
	case reply := <-c.replies:
		if reply[0].Kind == resp.Error {
			return nil, errorreply.New(string(reply[0].Data))
		}
		return reply, nil
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
}
