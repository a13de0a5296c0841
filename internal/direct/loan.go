package direct

import (
	"bytes"
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A loan is a socket that a go-redis client gets in place of a dial, through a hook.
// The client cannot close it.
type loan struct {
	net.Conn
	readTimeout time.Duration // 0 for none
	giveUp      func()
	answered    func(after time.Duration)
	wroteAt     time.Time

	lent  atomic.Bool
	first atomic.Pointer[[]byte] // the first bytes that were read
}

// Read gives the whole handshake up if it times out. With a deadline, a callback
// could ignore the error and leave a late reply for a call to take as its own.
func (l *loan) Read(p []byte) (int, error) {
	if l.readTimeout > 0 {
		defer time.AfterFunc(l.readTimeout, l.giveUp).Stop()
	}
	n, err := l.Conn.Read(p)
	if n > 0 {
		l.answered(time.Since(l.wroteAt))
	}
	if l.first.Load() == nil {
		l.first.Store(new(bytes.Clone(p[:n])))
	}
	return n, err
}

// Write looks for the server's reason if it has hung up before the first command.
func (l *loan) Write(p []byte) (int, error) {
	l.wroteAt = time.Now()
	n, err := l.Conn.Write(p)
	if err != nil && l.first.Load() == nil {
		_, _ = l.Read(make([]byte, 256))
	}
	return n, err
}

func (*loan) Close() error { return nil }

// explain returns why the server has turned the connection away, or else err. A server
// that is full or in protected mode says so and hangs up. go-redis takes that for a
// refusal of HELLO, goes on, and reports only the broken connection.
func (l *loan) explain(err error) error {
	if first := l.first.Load(); first != nil {
		line, _, _ := bytes.Cut(*first, []byte("\r\n"))
		if bytes.HasPrefix(line, []byte("-ERR max number of clients")) || bytes.HasPrefix(line, []byte("-DENIED ")) {
			return errorreply.New(string(line[1:]))
		}
	}
	return err
}

// through lends l to client, and returns a way to send commands with it. The first
// round trip sets off go-redis's handshake.
func (l *loan) through(ctx context.Context, client *redis.Client) roundTrip {
	client.AddHook(l)
	return func(commands ...[]string) ([][]resp.Value, error) {
		pipe, sent := client.Pipeline(), make([]*redis.RawCmd, len(commands))
		for i, command := range commands {
			args := make([]any, len(command))
			for j := range args {
				args[j] = command[j]
			}
			sent[i] = redis.NewRawCmd(ctx, args...) // its error replies are values, so any error is the handshake's
			_ = pipe.Process(ctx, sent[i])
		}
		if _, err := pipe.Exec(ctx); err != nil {
			return nil, l.explain(err)
		}
		replies := make([][]resp.Value, len(commands))
		for i, cmd := range sent {
			values, _, whole, err := new(resp.Decoder).Decode(nil, cmd.Val(), 1)
			if err != nil || whole != 1 {
				return nil, resp.ErrProtocol
			}
			replies[i] = values
		}
		return replies, nil
	}
}

func (l *loan) DialHook(redis.DialHook) redis.DialHook {
	return func(context.Context, string, string) (net.Conn, error) {
		if l.lent.Swap(true) {
			return nil, net.ErrClosed
		}
		return l, nil
	}
}

func (*loan) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (*loan) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}
