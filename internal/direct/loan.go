package direct

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// tlsAlert begins what a TLS server may send before it hangs up on plain text.
const tlsAlert = 21

var (
	aboutDatabase = regexp.MustCompile(`(?i)\bselect\b|DB index`)
	aboutPassword = regexp.MustCompile(`(?i)auth|password`)
)

// A loan is a socket that a go-redis client gets in place of a dial, through a hook.
// The client cannot close it.
type loan struct {
	net.Conn
	login *login

	lent  atomic.Bool
	first atomic.Pointer[string] // the first bytes that were read
	hello *heldHello             // nil unless go-redis's HELLO is to be held back
}

// errHelloRefused ends a login that has held its HELLO back. go-redis knows what to do instead.
var errHelloRefused = errors.New("login: HELLO was refused")

// A heldHello is the first command of a pipeline, and turns into go-redis's HELLO.
type heldHello struct{ redis.Cmder }

// Read gives the whole handshake up if it times out. With a deadline, a callback
// could ignore the error and leave a late reply for a call to take as its own.
func (l *loan) Read(p []byte) (int, error) {
	if timeout := l.login.dialer.readTimeout; timeout > 0 {
		defer time.AfterFunc(timeout, l.login.giveUp).Stop()
	}
	n, err := l.Conn.Read(p)
	if n > 0 {
		l.login.progress.Answered()
	}
	if l.first.Load() == nil {
		l.first.Store(new(string(p[:n])))
	}
	return n, err
}

// Write looks for the server's reason if it has hung up before the first command.
func (l *loan) Write(p []byte) (int, error) {
	n, err := l.Conn.Write(p)
	if err != nil && l.first.Load() == nil {
		_, _ = l.Read(make([]byte, 256))
	}
	return n, err
}

func (*loan) Close() error { return nil }

// explain adds the stage and the likely cure to an error of the handshake, and takes any password out.
//
// A server that is full or in protected mode says so and hangs up. go-redis takes that for a
// refusal of HELLO, goes on, and returns only the broken connection. So the first bytes are read too.
func (l *loan) explain(err error) error {
	first := *cmp.Or(l.first.Load(), new("?")) // Nothing has been read if the user's code failed first.
	if line, _, _ := strings.Cut(first, "\r\n"); strings.HasPrefix(line, "-ERR max number of clients") || strings.HasPrefix(line, "-DENIED ") {
		err = errorreply.New(line[1:])
	}
	var refusal string
	if reply, ok := errors.AsType[redis.Error](err); ok {
		refusal = reply.Error()
	}
	err = errorreply.Scrub(err)
	_, secure := l.Conn.(*tls.Conn)
	switch {
	case aboutDatabase.MatchString(refusal):
		return fmt.Errorf("database: %w: most clusters have only database 0, and any other needs +select", err)
	case aboutPassword.MatchString(refusal):
		return fmt.Errorf("login: %w: %s", err, l.login.dialer.loginAdvice)
	case !secure && (first == "" || first[0] == tlsAlert):
		return fmt.Errorf("login: %w: the server hung up without a word: if it uses TLS, write rediss:// or set TLSConfig", err)
	}
	return fmt.Errorf("login: %w", err)
}

// through lends l to client, and returns a way to send commands with it. The first
// round trip sets off go-redis's HELLO. It also carries the commands that go-redis
// would send after that, each with a round trip of its own. Once a HELLO has been accepted,
// go-redis need not see the answer before it goes on, so later ones share that round trip too.
func (l *loan) through(client *redis.Client) roundTrip {
	client.AddHook(l)
	ctx := l.login.ctx
	opts := client.Options()
	setUp := redis.Options{DisableIdentity: opts.DisableIdentity} // what is left for the first round trip to do
	opts.DisableIdentity = true
	if opts.OnConnect == nil { // which must find these done
		setUp.DB = opts.DB
		setUp.ClientName = opts.ClientName
		opts.DB = 0
		opts.ClientName = ""
	}

	return func(commands ...[]string) ([][]resp.Value, error) {
		pipe := client.Pipeline()
		if !l.lent.Load() && opts.OnConnect == nil && l.login.holdsHello {
			l.hello = &heldHello{redis.NewCmd(ctx, "hello")}
			_ = pipe.Process(ctx, l.hello)
		}
		var sent []*redis.RawCmd // their error replies are values, so any error is the login's
		for _, command := range commands {
			var args []any
			for _, arg := range command {
				args = append(args, arg)
			}
			sent = append(sent, redis.NewRawCmd(ctx, args...))
			_ = pipe.Process(ctx, sent[len(sent)-1])
		}
		var required []redis.Cmder
		if setUp.DB > 0 {
			required = append(required, pipe.Select(ctx, setUp.DB))
		}
		if setUp.ClientName != "" {
			required = append(required, pipe.Do(ctx, "client", "setname", setUp.ClientName))
		}
		if !setUp.DisableIdentity {
			pipe.ClientSetInfo(ctx, redis.WithLibraryName(opts.IdentitySuffix))
			pipe.ClientSetInfo(ctx, redis.WithLibraryVersion(redis.Version()))
		}
		setUp = redis.Options{DisableIdentity: true}
		_, _ = pipe.Exec(ctx) // Each command has its own error, and the library's name may be refused.

		if l.hello != nil && redis.HasErrorPrefix(l.hello.Err(), "") {
			return nil, errHelloRefused
		}

		var replies [][]resp.Value
		for _, cmd := range sent {
			if cmd.Err() != nil {
				return nil, l.explain(cmd.Err())
			}
			reply, _, whole, err := new(resp.Decoder).Decode(nil, cmd.Val(), 1)
			if err != nil || whole != 1 {
				return nil, resp.ErrProtocol
			}
			if errorreply.Code(resp.ErrorText(reply)) == "NOAUTH" {
				return nil, l.explain(errorreply.New("NOAUTH Authentication required."))
			}
			replies = append(replies, reply)
		}
		for _, cmd := range required {
			if cmd.Err() != nil && topology.ParseHello(replies[0]).Mode != "sentinel" { // That is the worse mistake.
				return nil, l.explain(cmd.Err())
			}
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

func (l *loan) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() == "hello" && l.hello != nil {
			l.hello.Cmder = cmd
			return nil
		}
		err := next(ctx, cmd)
		if cmd.Name() == "hello" {
			l.login.dialer.helloWorks.Store(err == nil)
		}
		return err
	}
}

func (*loan) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}
