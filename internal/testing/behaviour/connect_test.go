package behaviour

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// putAt stores keys of every shard through a new Client, which it closes.
func putAt(t *testing.T, url string) error {
	f := openURL(t, url, &redisbatch.Options{MaxAttempts: 1})
	defer f.Close()
	_, err := f.PutMany(t.Context(), itemsOf(keysOf("key:", 30), 0))
	return err
}

func TestEveryLoginInAURLIsUsedOrRefusedWithAdvice(t *testing.T) {
	t.Parallel()
	const password = "tanger+ine"
	escaped := url.QueryEscape(password)
	open := startStandalone(t)
	require.NoError(t, open.Admin().ACLSetUser(t.Context(), "viewer", "on", "nopass", "~*", "+@read").Err())
	group := startSentinels(t, realcluster.SentinelConfig{Password: password})
	locked := startSentinels(t, realcluster.SentinelConfig{Password: password, SentinelPassword: "clementine"})
	server, master := group.Primary().Addr(), "?master_name="+realcluster.MasterName

	for url, want := range map[string][]string{ // what the error says; nil for none
		"valkey://:" + password + "@" + server:                                       nil,
		"redis://default@" + open.Addr():                                             nil,
		"redis://" + group.Addrs()[0] + master + "&password=" + escaped:              nil,
		"redis://:clementine@" + locked.Addrs()[0] + master + "&password=" + escaped: nil,

		"redis://viewer@" + open.Addr():                                  {"NOPERM"},
		"redis://tangerine@" + open.Addr():                               {"login: WRONGPASS", "redis://:password@host"},
		"redis://" + password + "@" + server:                             {"login: WRONGPASS", "redis://:password@host"},
		"redis://" + server:                                              {"login: NOAUTH", "redis://user:password@host"},
		"redis://:" + password + "@" + server + "/99":                    {"database: ", "out of range"},
		"redis://" + open.Addr() + "?client_name=two+words":              {"login: ", "Client names cannot contain spaces"},
		"redis://:" + password + "@" + group.Addrs()[0] + master:         {server, "login: NOAUTH", "password="},
		"redis://" + group.Addrs()[0] + master + "&password=" + password: {server, "login: WRONGPASS", "%2B"},
		"redis://" + locked.Addrs()[0] + master + "&password=" + escaped: {"asking Sentinel: login: NOAUTH", "before the hosts"},
		"redis://" + group.Addrs()[0]:                                    {"role: ", "it is a Sentinel", "master_name"},
		"redis://" + group.Addrs()[0] + "/3":                             {"role: ", "it is a Sentinel", "master_name"},
		"redis://" + open.Addr() + master:                                {"role: ", "it is no Sentinel"},
	} {
		err := putAt(t, url)
		if want == nil {
			assert.NoError(t, err, url)
			continue
		}
		for _, words := range want {
			assert.ErrorContains(t, err, words, url)
		}
		assert.NotContains(t, fmt.Sprint(err), "tanger", url)
		assert.False(t, redisbatch.Retryable(err), err)
	}
	assert.ErrorContains(t, openURL(t, "redis://"+group.Addrs()[0], nil).Ping(t.Context()), "it is a Sentinel")
	assert.ErrorContains(t, putAt(t, "redis://"+deadListing(t, "").addr), "dial: ")

	onConnect := func(context.Context, *redis.Conn) error { return nil } // With it, go-redis selects the database.
	assert.ErrorContains(t, openUniversal(t, &redis.UniversalOptions{Addrs: []string{open.Addr()}, DB: 99, OnConnect: onConnect}, nil).Ping(t.Context()), "database: ")

	for _, viewer := range []*redis.UniversalOptions{{Username: "viewer"}, {CredentialsProvider: func() (string, string) { return "viewer", "" }}} {
		viewer.Addrs = []string{open.Addr()}
		f := openUniversal(t, viewer, nil)
		f.requireHits("key:1")
		_, err := f.DeleteMany(t.Context(), []string{"key:1"})
		assert.True(t, redis.IsPermissionError(err), err)
	}
}

// putsWithRoots is putAt in a process that trusts rootFile. A URL can name no roots, and
// a process reads the system's only once.
func putsWithRoots(t *testing.T, rootFile, url string) error {
	if runtime.GOOS != "linux" {
		t.Skip("SSL_CERT_FILE is not read here")
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestEachHostsCertificateIsForItsOwnNameOrTheURLs$")
	child.Env = append(os.Environ(), "SSL_CERT_FILE="+rootFile, "REDISBATCH_CHILD_URL="+url, "GORACE=atexit_sleep_ms=0")
	if output, err := child.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	return nil
}

func TestEachHostsCertificateIsForItsOwnNameOrTheURLs(t *testing.T) {
	if url := os.Getenv("REDISBATCH_CHILD_URL"); url != "" {
		require.NoError(t, putAt(t, url))
		return
	}
	t.Parallel()
	byName := strings.NewReplacer("127.0.0.1", "localhost").Replace

	group := startSentinels(t, realcluster.SentinelConfig{Sentinels: 2, TLS: true, Password: "pw", SentinelPassword: "other"})
	watched := "valkeys://:other@" + byName(strings.Join(group.Addrs(), ",")) + "?password=pw&master_name=" + realcluster.MasterName
	assert.NoError(t, putsWithRoots(t, group.RootFile(), watched))
	require.NoError(t, group.Failover())
	assert.NoError(t, putsWithRoots(t, group.RootFile(), watched))
	assert.Regexp(t, "asking Sentinel: TLS: .*certificate.*RootCAs", putAt(t, watched))

	cluster := rig.Real(t, realcluster.Config{TLS: true})
	addrs := cluster.Addrs()
	seeds := "rediss://" + byName(addrs[0]) + "," + addrs[1] + "," + addrs[2]
	for _, c := range []struct {
		certified [3]string
		query     string
		served    bool
	}{
		{[3]string{"localhost", "127.0.0.1", "127.0.0.1"}, "", true},
		{[3]string{"localhost", "localhost", "localhost"}, "", true},
		{[3]string{"localhost", "localhost", "localhost"}, "?tls_verify_node_host=true", false},
		{[3]string{"localhost", "127.0.0.1", "other.test"}, "", false},
	} {
		for node, host := range c.certified {
			require.NoError(t, cluster.Certify(node, host))
		}
		if err := putsWithRoots(t, cluster.RootFile(), seeds+c.query); c.served {
			assert.NoError(t, err, c)
		} else {
			assert.ErrorContains(t, err, "TLS: ", c)
		}
	}
}

func TestTheWrongSchemeIsAnErrorThatMentionsTLS(t *testing.T) {
	t.Parallel()
	secure, plain := startSentinels(t, realcluster.SentinelConfig{TLS: true}), startSentinels(t, realcluster.SentinelConfig{})
	master := "?master_name=" + realcluster.MasterName
	for _, url := range []string{secure.Primary().Addr(), ":pw@" + secure.Primary().Addr(), secure.Addrs()[0] + master} {
		assert.ErrorContains(t, putAt(t, "redis://"+url), "if it uses TLS, write rediss://")
	}
	for _, url := range []string{plain.Primary().Addr() + "?", plain.Addrs()[0] + master + "&"} {
		const advice = "if the server does not use TLS, write redis://"
		says := func(err error) bool { return strings.Contains(fmt.Sprint(err), advice) }
		assert.True(t, rig.Eventually(func() bool { return says(putAt(t, "rediss://"+url+"dial_timeout=300ms")) }))
		assert.True(t, rig.Eventually(func() bool {
			f := openURL(t, "rediss://"+url, nil)
			defer f.Close()
			_, err := f.GetMany(within(t, 100*time.Millisecond), []string{"key"})
			return says(err)
		}), "also when the call's deadline comes first")
	}
}
