package behaviour

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// haproxyConfig is the usual way to lead one address to whichever server is the
// primary. It leaves the connections to a demoted one open.
const haproxyConfig = `
global
  nbthread 1
  maxconn 100
defaults
  mode tcp
  timeout connect 30s
  timeout client 5m
  timeout server 5m
  timeout check 30s
listen redis
  bind fd@3
  option tcp-check
  tcp-check send "ROLE\r\nQUIT\r\n"
  tcp-check expect string master
  server first %s check inter 50ms rise 1 fall 1
  server second %s check inter 50ms rise 1 fall 1 backup
`

// startHAProxy returns a loopback address that leads to whichever of two servers is a primary.
func startHAProxy(t *testing.T, first, second string) string {
	binary, err := exec.LookPath("haproxy")
	if err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	require.NoError(t, err)
	config := filepath.Join(t.TempDir(), "haproxy.cfg")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, haproxyConfig, first, second), 0o600))

	// HAProxy inherits the socket, so no other program can take its port.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	socket, err := listener.File()
	require.NoError(t, err)
	defer socket.Close()

	proxy := exec.CommandContext(t.Context(), binary, "-db", "-f", config)
	proxy.ExtraFiles, proxy.Stderr = []*os.File{socket}, t.Output()
	require.NoError(t, proxy.Start())
	t.Cleanup(func() { _ = proxy.Wait() })
	return listener.Addr().String()
}

func TestHAProxyCarriesEveryOpAndAFailover(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		first, second := startStandalone(t), startStandalone(t)
		follow := func(replica *redis.Client, primary string) {
			host, port, _ := net.SplitHostPort(primary)
			require.NoError(t, replica.ReplicaOf(t.Context(), host, port).Err())
		}
		follow(second.Admin(), first.Addr())
		f := newSingleFixture(t, way, startHAProxy(t, first.Addr(), second.Addr()), nil)
		checkAgainstModel(t, f.Client, rig.Seed(t), "", func(int) {})

		// Each increment that was acknowledged counts once, and none that failed counts.
		var acknowledged, unknown int64
		increment := func() bool {
			results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Increment("count", 1, 0)})
			switch results[0].Status {
			case redisbatch.OK:
				acknowledged++
			case redisbatch.Unknown:
				unknown++
			}
			return results[0].Status == redisbatch.OK
		}
		countOn := func(server *redis.Client) int64 {
			count, _ := server.Get(t.Context(), "count").Int64()
			return count
		}
		require.True(t, increment())
		require.True(t, rig.Eventually(func() bool { return countOn(second.Admin()) == 1 }))

		require.NoError(t, second.Admin().ReplicaOf(t.Context(), "no", "one").Err())
		follow(first.Admin(), second.Addr())
		require.True(t, rig.Eventually(increment), "after the primary is demoted")
		assert.InDelta(t, acknowledged, countOn(second.Admin()), float64(unknown))

		require.True(t, rig.Eventually(func() bool { return countOn(first.Admin()) == countOn(second.Admin()) }))
		require.NoError(t, second.Stop())
		require.NoError(t, first.Admin().ReplicaOf(t.Context(), "no", "one").Err())
		require.True(t, rig.Eventually(increment), "after the primary is killed")
		assert.InDelta(t, acknowledged, countOn(first.Admin()), float64(unknown))
	})
}
