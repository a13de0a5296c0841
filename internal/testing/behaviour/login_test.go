package behaviour

import (
	"bufio"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/auth"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// providerFunc is a streaming provider that never sends new credentials.
type providerFunc func() (auth.UnsubscribeFunc, error)

func (p providerFunc) Subscribe(auth.CredentialsListener) (auth.Credentials, auth.UnsubscribeFunc, error) {
	unsubscribe, err := p()
	return auth.NewBasicCredentials("", ""), unsubscribe, err
}

func TestALoginThatHangsIsAbandonedAndTheNextWorks(t *testing.T) {
	var subscriptions atomic.Int32
	for name, hangIn := range map[string]func(o *redis.ClusterOptions, hangOnce func()){
		"StreamingCredentialsProvider": func(o *redis.ClusterOptions, hangOnce func()) {
			o.StreamingCredentialsProvider = providerFunc(func() (auth.UnsubscribeFunc, error) {
				hangOnce()
				subscriptions.Add(1)
				return func() error { subscriptions.Add(-1); return nil }, nil
			})
		},
		"CredentialsProvider": func(o *redis.ClusterOptions, hangOnce func()) {
			o.CredentialsProvider = func() (string, string) { hangOnce(); return "", "" }
		},
		"CredentialsProviderContext": func(o *redis.ClusterOptions, hangOnce func()) {
			o.CredentialsProviderContext = func(context.Context) (string, string, error) { hangOnce(); return "", "", nil }
		},
		"OnConnect": func(o *redis.ClusterOptions, hangOnce func()) {
			o.OnConnect = func(context.Context, *redis.Conn) error { hangOnce(); return nil }
		},
		"NewClient": func(o *redis.ClusterOptions, hangOnce func()) {
			o.NewClient = func(opts *redis.Options) *redis.Client { hangOnce(); return redis.NewClient(opts) }
		},
		"Dialer": func(o *redis.ClusterOptions, hangOnce func()) {
			o.Dialer = func(_ context.Context, network, addr string) (net.Conn, error) {
				hangOnce()
				return rig.Dial(context.Background(), network, addr)
			}
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var hung atomic.Bool
			keys, release := keysOf("key:", 30), make(chan struct{})
			cluster := filledCluster(t, keys)
			f := newFixture(t, rig.Open, cluster, nil, func(o *redis.ClusterOptions) {
				o.Addrs = o.Addrs[:1]
				hangIn(o, func() {
					if !hung.Swap(true) {
						<-release
					}
				})
			})
			f.requireHitsWithin(11*time.Second, keys)

			close(release) // what the late callback makes must not leak
			f.awaitIdle()
			f.requireHits(keys...)
			require.NoError(t, f.Close())
			assert.Zero(t, subscriptions.Load())
		})
	}
}

func TestAHandshakesErrorHoldsNoPassword(t *testing.T) {
	const password = "tangerine"
	for name, logIn := range map[string]tweak{
		"Password":            func(o *redis.ClusterOptions) { o.Password = password },
		"CredentialsProvider": func(o *redis.ClusterOptions) { o.CredentialsProvider = func() (string, string) { return "", password } },
		"CredentialsProviderContext": func(o *redis.ClusterOptions) {
			o.CredentialsProviderContext = func(context.Context) (string, string, error) { return "app", password, nil }
		},
		"StreamingCredentialsProvider": func(o *redis.ClusterOptions) { o.StreamingCredentialsProvider = streamOf("app", password) },
	} {
		t.Run(name, func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				echo := "-ERR unknown command 'auth', with args beginning with: '%s'\r\n"
				if way == rig.Open || name == "Password" { // New is not told what a provider has given
					echo = "-ERR no command auth %s here\r\n"
				}
				server := startScripted(t, func(args []string) string { return fmt.Sprintf(echo, args[len(args)-1]) })
				_, err := fixtureOf(t, way, way.Cluster(t, []string{server.addr}, nil, logIn)).GetMany(t.Context(), []string{"key"})
				require.ErrorContains(t, err, "auth")
				assert.NotContains(t, err.Error(), password)
			})
		})
	}
}

func TestOpenSaysThatAServerIsFull(t *testing.T) {
	const full = "ERR max number of clients reached"
	check := func(t *testing.T, addr string, tweaks ...tweak) {
		results, err := newSingleFixture(t, rig.Open, addr, &redisbatch.Options{MaxAttempts: 1}, tweaks...).PutMany(t.Context(), itemsOf([]string{"key"}, 0))
		assert.ErrorContains(t, err, full)
		assert.True(t, redisbatch.Retryable(err))
		requireAll(t, redisbatch.Failed, results)
	}
	runInBubble(t, "after the first command", func(t *testing.T) {
		check(t, listen(t, func(conn net.Conn) {
			_, _ = readCommand(bufio.NewReader(conn))
			_, _ = io.WriteString(conn, proto.Error(full))
		}))
	})
	runInBubble(t, "before the first command", func(t *testing.T) {
		addr := listen(t, func(conn net.Conn) { _, _ = io.WriteString(conn, proto.Error(full)) })
		check(t, addr, rig.Via(faultnet.BrokenPipe(0).Around(rig.Dial))) // The reset has arrived before the first write.
	})
	t.Run("a real server", func(t *testing.T) {
		server := startStandalone(t)
		require.NoError(t, server.Admin().ConfigSet(t.Context(), "maxclients", "1").Err())
		for range 20 {
			check(t, server.Addr())
			check(t, server.Addr(), func(o *redis.ClusterOptions) { o.Password = "pw" })
		}
	})
}

// certificateFor returns a self-signed certificate for a name or an IP address, and adds it to roots.
func certificateFor(t *testing.T, host string, roots *x509.CertPool) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), DNSNames: []string{host}}
	if ip := net.ParseIP(host); ip != nil {
		template.DNSNames, template.IPAddresses = nil, []net.IP{ip}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	parsed, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	roots.AddCert(parsed)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

func startPoserOnTLS(t *testing.T, id string, certificate tls.Certificate) *poser {
	p := newPoser(id)
	p.addr = listen(t, func(conn net.Conn) {
		p.serve(tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}))
	})
	return p
}

// This runs on sockets, because only go-redis's own Dialer uses TLSConfig.
func TestACertificateMayBeForTheAddressOrTheAnnouncedHostname(t *testing.T) {
	for name, c := range map[string]struct {
		certified []string // for the nodes after the seed, which all announce node.test
		accepted  bool
	}{
		"the hostname":   {[]string{"node.test", "node.test"}, true},
		"the address":    {[]string{"127.0.0.1", "127.0.0.1"}, true},
		"one of each":    {[]string{"node.test", "127.0.0.1"}, true},
		"some other one": {[]string{"other.test", "127.0.0.2"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			roots := x509.NewCertPool()
			var nodes []*poser
			for i, host := range append([]string{"127.0.0.1"}, c.certified...) {
				nodes = append(nodes, startPoserOnTLS(t, fmt.Sprint("id", i), certificateFor(t, host, roots)))
				nodes[i].hostname = "node.test"
			}
			for _, p := range nodes {
				p.tells(primariesOnly(nodes[0].listing, nodes[1].listing, nodes[2].listing)...)
			}
			f := fixtureOf(t, rig.Open, rig.Open.Cluster(t, []string{nodes[0].addr}, &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) {
				o.TLSConfig = &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}
			}))
			_, err := f.GetMany(t.Context(), keysOf("key:", 30))
			_, refused := errors.AsType[*tls.CertificateVerificationError](err)
			assert.Equal(t, [2]bool{c.accepted, !c.accepted}, [2]bool{err == nil, refused}, err)
			assert.Equal(t, c.accepted, nodes[1].takeServed()+nodes[2].takeServed() > 0)
		})
	}
}

func TestAReplicaThatHasLostItsPrimaryStopsGettingReads(t *testing.T) {
	const up, down = "role:slave\r\nmaster_link_status:up\r\n", "role:slave\r\nmaster_link_status:down\r\n"
	for _, pause := range []time.Duration{50 * time.Millisecond, 5 * time.Second} { // between calls
		t.Run(pause.String(), func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				board, primary, replica := newSwitchboard(), startPoser(t, "primary"), startPoser(t, "replica")
				for _, p := range []*poser{primary, replica} {
					p.tells([]listing{primary.listing, replica.listing})
				}
				f := board.client(t, way, []string{primary.addr}, &redisbatch.Options{ReadFromReplicas: true}, readOnly)
				servedByReplica := func() bool {
					replica.takeServed()
					f.requireHits("key")
					return replica.takeServed() > 0
				}
				replica.says("info replication", proto.String(up))
				repeat(10*time.Second, func() { require.True(t, servedByReplica()) })

				replica.says("info replication", proto.String(down))
				for start := time.Now(); time.Since(start) < 12*time.Second; {
					time.Sleep(pause)
					require.True(t, !servedByReplica() || time.Since(start) <= 4*time.Second, time.Since(start))
				}

				replica.says("info replication", proto.String(up))
				repeat(3*time.Second, func() { servedByReplica() })
				assert.True(t, servedByReplica(), "it is back with its link")

				replica.says("info replication", "-NOPERM this user has no permissions to run the 'info' command\r\n")
				repeat(10*time.Second, func() { require.True(t, servedByReplica(), "a user who may not ask keeps the replica") })
			})
		})
	}
}

func TestTheReplicaOfADeadPrimaryGoesOnServingReads(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		primary, replica := deadListing(t, "primary"), startPoser(t, "replica")
		replica.tells([]listing{primary, replica.listing})
		replica.says("info replication", proto.String("role:slave\r\nmaster_link_status:down\r\n"))
		f := newSwitchboard().client(t, rig.Open, []string{replica.addr}, &redisbatch.Options{ReadFromReplicas: true}, readOnly)
		repeat(20*time.Second, func() { f.requireHits("key") })
	})
}

// Only real servers show that they answer as the posers do.
func TestRealServersAreToldApartAndReportALostLink(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Primaries: 1, Replicas: 1})
	other, replica := rig.SharedReal(t), cluster.Admin(1)

	for _, rules := range []string{"+@all", documentedACL} {
		for _, admin := range []*redis.Client{cluster.Admin(0), replica, other.Admin(0)} {
			require.NoError(t, admin.ACLSetUser(t.Context(), "app", strings.Fields("reset on >pw ~* "+rules)...).Err())
		}
		board := newSwitchboard()
		f := board.client(t, rig.Open, cluster.Addrs()[:1], nil, func(o *redis.ClusterOptions) { o.Username, o.Password = "app", "pw" })
		f.store("b")
		other.ResetCounts()
		board.point(cluster.Addrs()[0], other.Addrs()[0]) // which owns the key's slot
		require.NoError(t, cluster.Admin(0).ClientKillByFilter(t.Context(), "user", "app").Err())
		require.True(t, rig.Eventually(func() bool {
			_, err := f.PutMany(t.Context(), itemsOf([]string{"b"}, 0))
			require.Error(t, err)
			return strings.Contains(err.Error(), "not a known node")
		}))
		assert.Zero(t, dataCommands(other))
		board.point(cluster.Addrs()[0], cluster.Addrs()[0])
		f.requireHitsWithin(patiently, []string{"b"})
	}

	var log exchangeLog
	f := newFixture(t, rig.Open, cluster, &redisbatch.Options{ReadFromReplicas: true, Hooks: log.hooks()}, readOnly)
	read := func() redisbatch.Status {
		time.Sleep(20 * time.Millisecond)
		log.take()
		return f.do(redisbatch.Get("b"))[0].Status
	}
	require.True(t, rig.Eventually(func() bool {
		return read() == redisbatch.OK && len(log.take()) == 1 && cluster.CommandCount(1, "get") > 0
	}))
	require.NoError(t, replica.ConfigSet(t.Context(), "masterauth", "wrong").Err())
	require.NoError(t, replica.ConfigSet(t.Context(), "masteruser", "nobody").Err())
	require.NoError(t, replica.ClientKillByFilter(t.Context(), "type", "master").Err())
	require.NoError(t, cluster.Admin(0).Del(t.Context(), "b").Err())
	assert.True(t, rig.Eventually(func() bool { return read() == redisbatch.NotFound }))
	assert.EqualValues(t, 1, replica.DBSize(t.Context()).Val(), "the replica still has the key")
}

func TestEveryErrorOfAnUntrustedNodeNamesItsCertificate(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		roots := x509.NewCertPool()
		good := startPoserOnTLS(t, "good", certificateFor(t, "node.test", roots))
		bad := startPoserOnTLS(t, "bad", certificateFor(t, "node.test", x509.NewCertPool()))
		good.tells(primariesOnly(bad.listing, good.listing)...)
		f := fixtureOf(t, way, way.Cluster(t, []string{good.addr}, nil, func(o *redis.ClusterOptions) {
			o.DialerRetries = 1
			o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := rig.Dial(ctx, network, addr)
				if err != nil {
					return nil, err
				}
				secure := tls.Client(conn, &tls.Config{RootCAs: roots, ServerName: "node.test", MinVersion: tls.VersionTLS12})
				if err := secure.HandshakeContext(ctx); err != nil {
					_ = conn.Close()
					return nil, err
				}
				return secure, nil
			}
		}))
		for range 25 {
			_, err := f.GetMany(within(t, deadline), []string{"b"}) // in slot 3300
			require.ErrorContains(t, err, "certificate")
			require.False(t, redisbatch.Retryable(err), err)
			time.Sleep(deadline)
		}
	})
}

func TestAConnectionThatCanNoLongerServeIsReplaced(t *testing.T) {
	for _, refusal := range []string{
		"NOAUTH Authentication required.", "REDIRECT 127.0.0.9:1", "READONLY You can't write against a read only replica.",
		"MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.",
	} {
		t.Run(strings.Fields(refusal)[0], func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				board, old, fresh := newSwitchboard(), startPoser(t, ""), startPoser(t, "")
				f := newSingleFixture(t, way, old.addr, nil, rig.Via(board.Dial))
				f.store("key")

				board.point(old.addr, fresh.addr)
				old.says("set key", "-"+refusal+"\r\n")
				f.store("key")
				assert.Equal(t, 1, fresh.takeServed())
			})
		})
	}
}
