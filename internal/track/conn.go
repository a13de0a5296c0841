package track

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"strings"
	"time"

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
	replies chan []resp.Value // It has room for one.
}

func (c *conn) read(onPush func([]resp.Value)) error {
	decoder := resp.Decoder{Pushes: resp.KeepPushes}
	reader := bufio.NewReaderSize(c.socket, 16<<10)
	for {
		reply, err := decoder.Read(reader)
		if err != nil {
			return err
		}
		if reply[0].Kind == resp.Push {
			onPush(reply)
			continue
		}
		select {
		case c.replies <- reply:
		default:
			return resp.ErrProtocol // No command asked for it.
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
		err = errorreply.New(resp.Text(reply))
	case <-c.ctx.Done():
		err = context.Cause(c.ctx)
	}
	return nil, fmt.Errorf("%s: %w", strings.ToUpper(command[0]+" "+command[1]), err)
}

// checkPrimary asks for the server's role with HELLO, which every user may send.
func (c *conn) checkPrimary() error {
	reply, err := c.ask("hello", "3")
	if err == nil && resp.Fields(reply)["role"] == "replica" {
		return errReplica
	}
	return err
}
