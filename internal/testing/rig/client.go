package rig

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// Client returns a client with go-redis's default options, apart from
// [Protocol] and what tweak changes. It is closed when t ends.
func Client(t testing.TB, addrs []string, tweak ...func(*redis.ClusterOptions)) *redis.ClusterClient {
	t.Helper()
	rdb := redis.NewClusterClient(clusterOptions(addrs, tweak))
	t.Cleanup(func() { _ = rdb.Close() }) // the test may have closed it
	return rdb
}

func clusterOptions(addrs []string, tweak []func(*redis.ClusterOptions)) *redis.ClusterOptions {
	options := &redis.ClusterOptions{Addrs: slices.Clone(addrs), Protocol: Protocol()}
	if network := memory.Load(); network != nil {
		options.Dialer = network.Dial
		// go-redis holds a lock during that part of its handshake. If a second
		// connection waits for it, the bubble's clock stops and the reply never comes.
		options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	} else if still.Load() {
		options.Dialer = dialStill
	}
	for _, f := range tweak {
		f(options)
	}
	return options
}

// Via is a tweak that sets the Dialer.
func Via(dial func(ctx context.Context, network, addr string) (net.Conn, error)) func(*redis.ClusterOptions) {
	return func(o *redis.ClusterOptions) { o.Dialer = dial }
}

// Unhurried is a tweak for tests of volume. go-redis's timeouts cover a whole
// pipeline, and under the race detector the in-process cluster can take longer
// over a large one than they allow by default.
func Unhurried(o *redis.ClusterOptions) { o.ReadTimeout, o.WriteTimeout = 2*time.Minute, 2*time.Minute }

// Protocol returns the RESP version that tests should speak: 2 or 3 as
// REDISBATCH_PROTOCOL says, or else go-redis's default of 3. It panics on any
// other value, rather than test something that was not asked for.
func Protocol() int {
	switch value := os.Getenv("REDISBATCH_PROTOCOL"); value {
	case "2":
		return 2
	case "3", "":
		return 3
	default:
		panic(fmt.Sprintf("REDISBATCH_PROTOCOL is %q, want 2 or 3", value))
	}
}
