//go:build unix

package behaviour

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

const stoppedEnv = "REDISBATCH_STOPPED_CHILD" // the server's address and the ReadTimeout

// A process that is stopped, as by a debugger or a container's freezer, wakes with
// its timeouts expired and the replies in its sockets. Virtual time cannot show
// that, since it runs every timer on time. With New, the timeout is go-redis's.
func TestRealServersAnswerTheWritesOfAStoppedProcess(t *testing.T) {
	if setup := os.Getenv(stoppedEnv); setup != "" {
		writeAndStop(t, setup)
		return
	}
	t.Parallel()
	rig.RequireServer(t)
	// A machine too slow to stop the child in time is given a longer timeout.
	for timeout := 500 * time.Millisecond; timeout < patiently; timeout *= 2 {
		if status := statusAfterStop(t, timeout); status != "late" {
			require.Equal(t, redisbatch.OK.String(), status)
			return
		}
	}
	t.Fatal("the child never stopped within its timeout")
}

// statusAfterStop answers a child's write while the child is stopped, and returns
// what it says of the write after its ReadTimeout.
func statusAfterStop(t *testing.T, timeout time.Duration) string {
	server, err := realcluster.StartStandalone()
	require.NoError(t, err)
	defer server.Close()
	admin := server.Admin()
	require.NoError(t, admin.Do(t.Context(), "client", "pause", time.Hour.Milliseconds(), "write").Err())

	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), fmt.Sprintln(stoppedEnv+"="+server.Addr(), int64(timeout)))
	output, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	defer func() {
		_ = child.Process.Kill()
		_ = child.Wait()
	}()
	lines := bufio.NewScanner(output)
	if lines.Scan(); lines.Text() != "stopping" {
		return lines.Text()
	}
	var state syscall.WaitStatus
	_, err = syscall.Wait4(child.Process.Pid, &state, syscall.WUNTRACED, nil)
	require.NoError(t, err)
	require.True(t, state.Stopped())
	info, err := admin.InfoMap(t.Context(), "clients").Result()
	require.NoError(t, err)
	if info["Clients"]["blocked_clients"] == "0" {
		return "late" // the write had not left
	}

	require.NoError(t, admin.ClientUnpause(t.Context()).Err())
	require.True(t, rig.Eventually(func() bool { return admin.Exists(t.Context(), "key").Val() == 1 }))
	time.Sleep(timeout * 3 / 2)
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	lines.Scan()
	return lines.Text()
}

// writeAndStop is the child. It stops itself while its write waits for the server.
func writeAndStop(t *testing.T, setup string) {
	var (
		addr    string
		timeout time.Duration
	)
	_, err := fmt.Sscan(setup, &addr, &timeout)
	require.NoError(t, err)
	client := rig.Open.Single(t, addr, nil, func(o *redis.ClusterOptions) { o.ReadTimeout, o.Dialer = timeout, dialDrowsy })
	if _, err := client.GetMany(t.Context(), []string{"key"}); err != nil {
		fmt.Println("late")
		return
	}
	start, status := time.Now(), make(chan redisbatch.Status)
	go func() {
		results, _ := client.PutMany(t.Context(), []redisbatch.Item{{Key: "key", Value: []byte("value")}})
		status <- results[0].Status
	}()
	time.Sleep(timeout / 20)
	if time.Since(start) > timeout/4 {
		fmt.Println("late")
		return
	}
	fmt.Println("stopping")
	require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGSTOP))
	fmt.Println(<-status)
}

// A drowsy is a socket whose reader is slow to wake. When a process resumes, its
// timers race its sockets, and this lets the timers win.
type drowsy struct{ *net.TCPConn }

func dialDrowsy(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return drowsy{conn.(*net.TCPConn)}, nil
}

func (c drowsy) Read(p []byte) (int, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	waited := false
	err = raw.Read(func(fd uintptr) bool {
		_, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
		empty := errors.Is(err, syscall.EAGAIN)
		waited = waited || empty
		return !empty
	})
	if err != nil {
		return 0, err
	}
	if waited {
		time.Sleep(10 * time.Millisecond)
	}
	return c.TCPConn.Read(p)
}
