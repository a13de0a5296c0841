package direct

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http/httptrace"
	"os"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/topology"
)

var (
	errLoginTimeout = fmt.Errorf("login: the node did not answer the handshake, or a credentials provider or OnConnect hung: %w", os.ErrDeadlineExceeded)

	// A server without TLS takes the start of a TLS handshake for half a command, and waits.
	errNoTLS = errors.New("TLS: the handshake has not finished: if the server does not use TLS, write redis:// or drop TLSConfig")
)

// A login is one attempt to make a connection. It calls the user's code, which may
// panic or never return, so it runs on a goroutine of its own and can be abandoned.
// Its errors name their stage: dial, TLS, login, database or role.
type login struct {
	dialer   *Dialer
	opts     redis.Options
	progress *lane.Progress

	holdsHello bool // HELLO travels with the rest of the handshake

	ctx    context.Context // its end abandons the login, and closes the socket
	giveUp func()
	limit  *time.Timer // calls giveUp

	// The results, which hold only if run returns no error.
	session Session
	keep    func() bool // saves the socket from the end of ctx, and reports whether it was in time
	intro   topology.Introduction
}

// run returns when the connection is ready, or has failed, taken too long or is no longer wanted.
func (l *login) run(wanted context.Context) error {
	l.ctx, l.giveUp = context.WithCancel(l.dialer.ctx)
	defer l.giveUp()
	defer context.AfterFunc(wanted, l.giveUp)()
	l.limit = time.AfterFunc(l.dialer.loginTimeout(), l.giveUp)
	defer l.limit.Stop()

	done := make(chan error, 1)
	go callback.Run(l.connect, func(err error) { done <- err })
	select {
	case err := <-done:
		if (err == nil && l.keep()) || (err != nil && l.ctx.Err() == nil) {
			return err
		}
	case <-l.ctx.Done():
	}
	return errLoginTimeout
}

func (l *login) connect() error {
	d := l.dialer
	client := d.newClient(&l.opts)
	defer client.Close()
	opts := client.Options()
	d.db.Store(int64(opts.DB))
	if err := l.fetchCredentials(opts); err != nil {
		return fmt.Errorf("login: %w", err)
	}

	socket, err := l.dial(opts)
	if err != nil {
		return err
	}
	l.session.Socket = socket
	l.keep = context.AfterFunc(l.ctx, func() { _ = callback.Protect(socket.Close) })
	lent := &loan{Conn: socket, login: l}
	l.intro, err = d.introduce(l.opts.Addr, lent.through(client))
	if err == nil && d.readTimeout >= 0 { // go-redis may have left a deadline.
		_ = socket.SetDeadline(time.Time{})
	}
	return err
}

// fetchCredentials puts the user and password of a provider in opts, and takes the providers out.
func (l *login) fetchCredentials(opts *redis.Options) (err error) {
	switch {
	case l.dialer.credentials != nil:
		opts.Username, opts.Password, l.session.Generation, err = l.dialer.credentials.current(l.ctx)
	case opts.CredentialsProviderContext != nil:
		opts.Username, opts.Password, err = opts.CredentialsProviderContext(l.ctx)
	case opts.CredentialsProvider != nil:
		opts.Username, opts.Password = opts.CredentialsProvider()
	}
	opts.CredentialsProvider = nil
	opts.CredentialsProviderContext = nil
	// go-redis would skip the login of a user without a password, who would then be "default".
	opts.AuthEmptyPassword = opts.AuthEmptyPassword || opts.Username != "default"
	return err
}

// dial is not left to go-redis, which would try again, and on a goroutine where nobody
// can recover a panic. It has its own timeout, and the handshake's starts after it.
func (l *login) dial(opts *redis.Options) (net.Conn, error) {
	if err := l.ctx.Err(); err != nil {
		return nil, err
	}
	d := l.dialer
	l.limit.Stop()
	defer l.limit.Reset(d.loginTimeout())

	// With TLS the Dialer also shakes hands, so only a trace tells when it has connected.
	var inTLS atomic.Bool
	ctx := httptrace.WithClientTrace(l.ctx, &httptrace.ClientTrace{ConnectDone: func(_, _ string, err error) {
		if err == nil && opts.TLSConfig != nil {
			inTLS.Store(true)
			d.awaitsTLS.Store(true)
		}
	}})
	if d.dialTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.dialTimeout)
		defer cancel()
		l.limit.Reset(max(d.dialTimeout, d.dialTimeout+defaultTimeout)) // for a Dialer that ignores ctx
	}
	socket, err := opts.Dialer(ctx, opts.Network, opts.Addr)
	d.awaitsTLS.Store(false)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case err == nil:
		return socket, nil
	case untrusted:
		return nil, fmt.Errorf("TLS: %w: use the name that the certificate is for, and have TLSConfig.RootCAs trust its issuer", err)
	case inTLS.Load():
		return nil, fmt.Errorf("%w: %w", errNoTLS, err)
	}
	return nil, fmt.Errorf("dial: %w: check the address, and that the server is running", err)
}
