package direct

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/target"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// go-redis's defaults.
const (
	defaultTimeout  = 5 * time.Second
	defaultIdleTime = 30 * time.Minute
)

// A Dialer makes connections that are ready for commands.
type Dialer struct {
	// Table judges each connection. It is nil for a Dialer of Sentinels.
	Table *topology.Table

	ctx    context.Context // ends when the Dialer is closed
	cancel context.CancelFunc

	template    redis.Options
	newClient   func(*redis.Options) *redis.Client
	credentials *credentials // nil unless they are streamed
	loginAdvice string
	urlHost     string

	seeds      []string // nil unless the layout comes from the servers
	myIDWorks  atomic.Bool
	helloWorks atomic.Bool
	awaitsTLS  *atomic.Bool // the latest dial has connected, and its TLS handshake is under way

	fittedIP, fittedHost atomic.Int32 // see certificateNames

	// A timeout of 0 is none. So is a negative one, which also forbids deadlines
	// because the connections do not support them.
	dialTimeout, readTimeout, writeTimeout time.Duration

	maxIdleTime, maxLifetime, lifetimeJitter time.Duration // 0 or less for no limit
	maxConns                                 int           // to one node; 0 for no limit

	db atomic.Int64
}

// SentinelDialer returns a Dialer of the Sentinels that watch d's servers.
func (d *Dialer) SentinelDialer(to *target.Servers) *Dialer {
	sentinels := dialerOf(to)
	sentinels.awaitsTLS = d.awaitsTLS
	return sentinels
}

func dialerOf(to *target.Servers) *Dialer {
	d := newDialer(&to.ClusterOptions)
	d.loginAdvice = to.LoginAdvice
	d.urlHost = to.URLHost
	return d
}

func newDialer(o *redis.ClusterOptions) *Dialer {
	d := &Dialer{
		awaitsTLS:   new(atomic.Bool),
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
	d.readTimeout = o.ReadTimeout
	d.writeTimeout = o.WriteTimeout
	if !filledIn(o) {
		d.readTimeout = resolveTimeout(o.ReadTimeout, defaultTimeout)
		d.writeTimeout = resolveTimeout(o.WriteTimeout, d.readTimeout)
	}

	d.template = redis.Options{
		ClientName: o.ClientName, Dialer: o.Dialer, OnConnect: o.OnConnect, TLSConfig: o.TLSConfig.Clone(),
		Protocol: o.Protocol, Username: o.Username, Password: o.Password, AuthEmptyPassword: o.AuthEmptyPassword,
		CredentialsProvider: o.CredentialsProvider, CredentialsProviderContext: o.CredentialsProviderContext,
		DisableIdentity: o.DisableIdentity || o.DisableIndentity, //nolint:staticcheck // programs still set the old one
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

// Stuck says what may be keeping the latest dial, or returns nil.
func (d *Dialer) Stuck() error {
	if d.awaitsTLS.Load() {
		return errNoTLS
	}
	return nil
}

// A Session is a connection that is logged in and leads to the Client's own deployment.
type Session struct {
	Socket     net.Conn
	Generation uint64 // of its credentials

	revoked func() bool // see [topology.Table.Admit]
}

// An admittedConn expires when the table revokes its admission.
type admittedConn struct {
	lane.Conn
	revoked func() bool
}

func (c admittedConn) Expired(usedAt, now time.Time) bool {
	return c.revoked() || c.Conn.Expired(usedAt, now)
}

// Transport implements [topology.Source].
func (d *Dialer) Transport(addr string) lane.Transport {
	return lane.Transport{Dial: func(ctx context.Context, progress *lane.Progress) (lane.Conn, error) {
		session, err := d.dial(ctx, addr, 0, progress)
		if err != nil {
			return nil, err
		}
		return admittedConn{newConn(session, addr, d), session.revoked}, nil
	}}
}

// DialRESP3 connects to addr, unless ctx ends or the Dialer is closed first. The socket is closed when ctx ends.
func (d *Dialer) DialRESP3(ctx context.Context, addr string) (Session, error) {
	session, err := d.dial(ctx, addr, 3, new(lane.Progress))
	if err == nil {
		context.AfterFunc(ctx, func() { _ = callback.Protect(session.Socket.Close) })
	}
	return session, err
}

// dial makes a connection to addr that the table admits. A protocol of 0 is that of the user's options.
func (d *Dialer) dial(ctx context.Context, addr string, protocol int, progress *lane.Progress) (Session, error) {
	opts := d.template
	opts.Addr = addr
	opts.Protocol = cmp.Or(protocol, opts.Protocol)
	for dials := 1; ; dials++ {
		l, err := d.logIn(ctx, opts, progress)
		if err == nil && d.Table != nil {
			if l.session.revoked, err = d.Table.Admit(addr, l.intro); err != nil {
				_ = callback.Protect(l.session.Socket.Close)
			}
		}
		switch {
		case err == nil:
			return l.session, nil
		case d.ctx.Err() != nil:
			return Session{}, redis.ErrClosed
		case !errors.Is(err, topology.ErrReplica) || dials == topology.ReplicaDials:
			return Session{}, err
		}
	}
}

// logIn runs a login for each name that the server's certificate may be for, until one
// fits. It starts with the kind of name that fitted last.
func (d *Dialer) logIn(ctx context.Context, opts redis.Options, progress *lane.Progress) (l *login, err error) {
	names, fitted := d.certificateNames(opts.Addr)
	first := int(fitted.Load())
	for i := range names {
		at := (first + i) % len(names)
		if i > 0 && names[at] == names[first] {
			continue
		}
		if opts.TLSConfig = opts.TLSConfig.Clone(); opts.TLSConfig != nil {
			opts.TLSConfig.ServerName = names[at]
		}
		opts.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
		l = &login{dialer: d, opts: opts, progress: progress, holdsHello: d.helloWorks.Load() && !progress.Tentative}
		if err = l.run(ctx); errors.Is(err, errHelloRefused) {
			l = &login{dialer: d, opts: opts, progress: progress}
			err = l.run(ctx)
		}
		if err == nil {
			fitted.Store(int32(at))
		}
		if _, misnamed := errors.AsType[x509.HostnameError](err); !misnamed {
			break
		}
	}
	return l, err
}

// certificateNames returns the ServerName of the user's TLSConfig, or else the host of addr, the URL's
// first host and the hostname that the node announces. fitted holds the index of the last that did.
func (d *Dialer) certificateNames(addr string) (names []string, fitted *atomic.Int32) {
	config := cmp.Or(d.template.TLSConfig, &tls.Config{ServerName: "none"})
	if config.ServerName != "" {
		return []string{config.ServerName}, new(atomic.Int32)
	}
	host, _, _ := net.SplitHostPort(addr)
	urlHost := cmp.Or(d.urlHost, host)
	announced := host
	if d.Table != nil {
		announced = cmp.Or(d.Table.Hostname(addr), host)
	}
	if net.ParseIP(host) != nil { // A name comes first, since TLS tells the server only those.
		return []string{urlHost, host, announced}, &d.fittedIP
	}
	return []string{host, urlHost, announced}, &d.fittedHost
}

// expiry returns when a connection that is made now must be retired, or zero for never.
func (d *Dialer) expiry(now time.Time) time.Time {
	if d.maxLifetime <= 0 {
		return time.Time{}
	}
	jitter := max(d.lifetimeJitter, 0)
	return now.Add(d.maxLifetime - jitter + rand.N(2*jitter+1))
}

// Close ends the dials under way. The table's nodes close their connections.
func (d *Dialer) Close() error {
	d.cancel()
	if d.credentials == nil {
		return nil
	}
	return d.credentials.close()
}
