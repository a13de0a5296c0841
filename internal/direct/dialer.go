package direct

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/redisbatch/redisbatch/internal/lane"
)

// go-redis's defaults.
const (
	defaultTimeout  = 5 * time.Second
	defaultIdleTime = 30 * time.Minute
)

// A Dialer makes connections that are ready for commands.
type Dialer struct {
	ctx    context.Context // ends when the Dialer is closed
	cancel context.CancelFunc

	template    redis.Options
	newClient   func(*redis.Options) *redis.Client
	credentials *credentials // nil unless they are streamed
	greeter     greeter

	verifyHostnames atomic.Bool // certificates have been for announced names, not for addresses

	// A timeout of 0 is none. So is a negative one, which also forbids deadlines
	// because the connections do not support them.
	dialTimeout, readTimeout, writeTimeout time.Duration

	maxIdleTime, maxLifetime, lifetimeJitter time.Duration // 0 or less for no limit
	maxConns                                 int           // to one node; 0 for no limit

	db atomic.Int64
}

func newDialer(o *redis.ClusterOptions) *Dialer {
	d := &Dialer{
		newClient:   o.NewClient,
		dialTimeout: max(cmp.Or(o.DialTimeout, defaultTimeout), 0),
		maxIdleTime: cmp.Or(o.ConnMaxIdleTime, defaultIdleTime),
		maxLifetime: o.ConnMaxLifetime, lifetimeJitter: min(o.ConnMaxLifetimeJitter, o.ConnMaxLifetime),
		maxConns: max(o.MaxActiveConns, 0),
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	if d.newClient == nil {
		d.newClient = redis.NewClient
	}
	// In the copy that ClusterClient.Options returns, the defaults are filled in and
	// "no timeout" has become 0.
	d.readTimeout, d.writeTimeout = o.ReadTimeout, o.WriteTimeout
	if !filledIn(o) {
		d.readTimeout = resolveTimeout(o.ReadTimeout, defaultTimeout)
		d.writeTimeout = resolveTimeout(o.WriteTimeout, d.readTimeout)
	}

	d.template = redis.Options{
		ClientName: o.ClientName, Dialer: o.Dialer, OnConnect: o.OnConnect, TLSConfig: o.TLSConfig.Clone(),
		Protocol: o.Protocol, Username: o.Username, Password: o.Password, AuthEmptyPassword: o.AuthEmptyPassword,
		CredentialsProvider: o.CredentialsProvider, CredentialsProviderContext: o.CredentialsProviderContext,
		DisableIdentity: o.DisableIdentity || o.DisableIndentity, //nolint:staticcheck // programs still set the misspelt one
		IdentitySuffix:  o.IdentitySuffix,

		DialTimeout: o.DialTimeout,
		ReadTimeout: -2, WriteTimeout: -2, // the login bounds the handshake
		PoolSize: 1, PipelinePoolSize: -1, MaxRetries: -1, DialerRetries: 1, ReadBufferSize: 4 << 10, WriteBufferSize: 4 << 10,
	}
	if o.StreamingCredentialsProvider != nil {
		d.credentials = &credentials{provider: o.StreamingCredentialsProvider, turn: make(chan struct{}, 1)}
	}
	return d
}

// filledIn reports whether go-redis has filled in the defaults of o. A program may
// set some of these fields itself, but hardly all.
func filledIn(o *redis.ClusterOptions) bool {
	return o.NewClient != nil && o.ShardPicker != nil && o.FailingTimeoutSeconds != 0 && o.DialerRetryTimeout != 0 &&
		o.PoolSize != 0 && o.ClusterStateReloadInterval != 0
}

func resolveTimeout(timeout, fallback time.Duration) time.Duration {
	if timeout == -1 {
		return 0
	}
	return cmp.Or(timeout, fallback)
}

// ReadTimeout returns how long a node may be silent, or 0 for ever.
func (d *Dialer) ReadTimeout() time.Duration { return max(d.readTimeout, 0) }

// Context returns a context that ends when the Dialer is closed.
func (d *Dialer) Context() context.Context { return d.ctx }

// DB returns the database that the connections select, which a NewClient can set.
func (d *Dialer) DB() int { return int(d.db.Load()) }

// Generation counts the changes of streamed credentials. A connection that was
// made in an earlier generation must be replaced, since nothing logs it in again.
func (d *Dialer) Generation() uint64 {
	if d.credentials == nil {
		return 0
	}
	return d.credentials.generation.Load()
}

// loginTimeout bounds a handshake. That gets longer than a short read timeout, since
// it takes several round trips and may have to fetch credentials.
func (d *Dialer) loginTimeout() time.Duration { return max(d.readTimeout, defaultTimeout) }

// A Session is a connection that is logged in and leads to the Client's own cluster.
type Session struct {
	Socket     net.Conn
	Generation uint64 // of its credentials
}

// DialRESP3 connects to addr, unless ctx ends or the Dialer is closed first.
func (d *Dialer) DialRESP3(ctx context.Context, addr string) (Session, error) {
	return d.dial(ctx, addr, 3, observer{func() {}, func(time.Duration) {}})
}

// dial logs in to addr. A protocol of 0 is that of the user's options.
func (d *Dialer) dial(ctx context.Context, addr string, protocol int, watch observer) (Session, error) {
	table := d.greeter.table.Load()
	var hostname string
	if config := d.template.TLSConfig; table != nil && config != nil && config.ServerName == "" {
		hostname = table.Hostname(addr)
	}

	// A certificate may be for the node's address or for the name that it announces.
	// Whichever fitted last is tried first.
	byHostname := hostname != "" && d.verifyHostnames.Load()
	l := d.newLogin(addr, protocol, hostname, byHostname)
	err := l.run(ctx, watch)
	if _, misnamed := errors.AsType[x509.HostnameError](err); misnamed && hostname != "" {
		d.verifyHostnames.Store(!byHostname)
		l = d.newLogin(addr, protocol, hostname, !byHostname)
		err = l.run(ctx, watch)
	}

	if err == nil && l.intro != nil {
		if err = d.greeter.table.Load().Admit(addr, l.intro.id, l.intro.view); err != nil {
			_ = lane.Protect(l.session.Socket.Close)
		}
	}
	switch {
	case err == nil:
		return l.session, nil
	case d.ctx.Err() != nil:
		return Session{}, redis.ErrClosed
	}
	return Session{}, err
}

func (d *Dialer) newLogin(addr string, protocol int, hostname string, byHostname bool) *login {
	opts := d.template
	opts.Addr, opts.Protocol = addr, cmp.Or(protocol, opts.Protocol)
	opts.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	if byHostname {
		opts.TLSConfig = opts.TLSConfig.Clone()
		opts.TLSConfig.ServerName = hostname
	}
	return &login{dialer: d, opts: opts}
}

// expiry returns when a connection that is made now must be retired, or zero for never.
func (d *Dialer) expiry(now time.Time) time.Time {
	if d.maxLifetime <= 0 {
		return time.Time{}
	}
	jitter := max(d.lifetimeJitter, 0)
	return now.Add(d.maxLifetime - jitter + rand.N(2*jitter+1))
}

func (d *Dialer) close() error {
	d.cancel()
	if d.credentials == nil {
		return nil
	}
	return d.credentials.close()
}
