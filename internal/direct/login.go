package direct

import (
	"context"
	"fmt"
	"net"
	"net/http/httptrace"
	"os"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
)

var errLoginTimeout = fmt.Errorf("the node did not answer the handshake, or a credentials provider or OnConnect hung: %w", os.ErrDeadlineExceeded)

// A login is one attempt to make a connection. It calls the user's code, which may
// panic or never return, so it runs on a goroutine of its own and can be abandoned.
type login struct {
	dialer *Dialer
	opts   redis.Options

	ctx    context.Context // its end abandons the login, and closes the socket
	giveUp func()
	limit  *time.Timer // calls giveUp

	// The results, which hold only if run returns no error.
	session Session
	keep    func() bool // saves the socket from the end of ctx, and reports whether it was in time
	intro   *introduction
}

// An observer is told when a login has connected, and when the server answers a part of it.
type observer struct {
	connected func()
	answered  func(after time.Duration)
}

// run returns when the connection is ready, or has failed, taken too long or is no longer wanted.
func (l *login) run(wanted context.Context, watch observer) error {
	ctx, cancel := context.WithCancel(l.dialer.ctx)
	defer cancel()
	defer context.AfterFunc(wanted, cancel)()
	l.ctx, l.giveUp, l.limit = ctx, cancel, time.AfterFunc(l.dialer.loginTimeout(), cancel)
	defer l.limit.Stop()

	done := make(chan error, 1)
	go func() {
		err := lane.ErrPanic // it stands if the user's code ends this goroutine
		defer func() { done <- err }()
		err = lane.Protect(func() error { return l.connect(watch) })
	}()
	select {
	case err := <-done:
		if err == nil && l.keep() || err != nil && ctx.Err() == nil {
			return err
		}
	case <-ctx.Done():
	}
	return errLoginTimeout
}

func (l *login) connect(watch observer) (err error) {
	d, opts := l.dialer, &l.opts
	if d.credentials != nil {
		opts.CredentialsProvider, opts.CredentialsProviderContext = nil, nil
		if opts.Username, opts.Password, l.session.Generation, err = d.credentials.current(l.ctx); err != nil {
			return err
		}
	}
	client := d.newClient(opts)
	defer client.Close()
	d.db.Store(int64(client.Options().DB))

	socket, err := l.dial(client.Options(), watch.connected)
	if err != nil {
		return err
	}
	watch.connected()
	l.session.Socket, l.keep = socket, context.AfterFunc(l.ctx, func() { _ = lane.Protect(socket.Close) })
	passwords := watchPasswords(client.Options())
	lent := &loan{Conn: socket, readTimeout: d.ReadTimeout(), giveUp: l.giveUp, answered: watch.answered}
	l.intro, err = d.greeter.greet(opts.Addr, lent.through(l.ctx, client))
	if err == nil && d.readTimeout >= 0 { // go-redis may have left a deadline
		_ = socket.SetDeadline(time.Time{})
	}
	return errorreply.Scrub(err, *passwords...)
}

// watchPasswords returns the password of opts, and adds those that its providers give.
func watchPasswords(opts *redis.Options) *[]string {
	passwords := []string{opts.Password}
	provide := opts.CredentialsProviderContext
	if plain := opts.CredentialsProvider; provide == nil && plain != nil {
		provide = func(context.Context) (username, password string, _ error) {
			username, password = plain()
			return username, password, nil
		}
	}
	if provide != nil {
		opts.CredentialsProviderContext = func(ctx context.Context) (username, password string, err error) {
			username, password, err = provide(ctx)
			passwords = append(passwords, password)
			return username, password, err
		}
	}
	return &passwords
}

// dial is not left to go-redis, which would try again, and on a goroutine where nobody
// can recover a panic. It has its own timeout, and the handshake's starts after it.
func (l *login) dial(opts *redis.Options, connected func()) (net.Conn, error) {
	if err := l.ctx.Err(); err != nil {
		return nil, err
	}
	l.limit.Stop()
	defer l.limit.Reset(l.dialer.loginTimeout())
	// With TLS the Dialer also shakes hands, so only a trace tells when it has connected.
	ctx := httptrace.WithClientTrace(l.ctx, &httptrace.ClientTrace{ConnectDone: func(_, _ string, err error) {
		if err == nil {
			connected()
		}
	}})
	if timeout := l.dialer.dialTimeout; timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
		l.limit.Reset(max(timeout, timeout+defaultTimeout)) // for a Dialer that ignores ctx
	}
	return opts.Dialer(ctx, opts.Network, opts.Addr)
}
