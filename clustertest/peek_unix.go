//go:build unix

package clustertest

import (
	"errors"
	"os"
	"sync"
	"syscall"
)

// standIns are real sockets, one in each state that a peek can find. go-redis and
// redisbatch peek at an idle connection's descriptor to learn whether the server
// has hung up. Without one they would lose a write after each restart of a node,
// which they do not in production.
type standIns struct{ idle, readable, ended int }

var loadStandIns = sync.OnceValues(func() (standIns, error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	var pairs [2][2]int
	for i := range pairs {
		var err error
		if pairs[i], err = syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0); err != nil {
			return standIns{}, os.NewSyscallError("socketpair", err)
		}
		syscall.CloseOnExec(pairs[i][0])
		syscall.CloseOnExec(pairs[i][1])
	}
	s := standIns{idle: pairs[0][0], readable: pairs[0][1], ended: pairs[1][0]}
	_, err := syscall.Write(s.idle, []byte{0})
	return s, errors.Join(err, syscall.SetNonblock(s.idle, true), syscall.Close(pairs[1][1]))
})

// SyscallConn gives a descriptor that is good for MSG_PEEK and nothing else.
func (c *conn) SyscallConn() (syscall.RawConn, error) {
	sockets, err := loadStandIns()
	if err != nil {
		return nil, err
	}
	return peeker{c, sockets}, nil
}

type peeker struct {
	conn    *conn
	sockets standIns
}

func (p peeker) Control(f func(fd uintptr)) error {
	c, fd := p.conn, p.sockets.idle
	err := c.change("raw-control", func() {
		if c.unread.Len() > 0 {
			fd = p.sockets.readable
		} else if c.peer.writeClosed || c.reset {
			fd = p.sockets.ended
		}
	})
	if err == nil {
		f(uintptr(fd))
	}
	return err
}

// Read calls f once. It cannot wait for the connection to become readable.
func (p peeker) Read(f func(fd uintptr) (done bool)) error {
	var done bool
	if err := p.Control(func(fd uintptr) { done = f(fd) }); err != nil || done {
		return err
	}
	return p.conn.fail("raw-read", errors.ErrUnsupported)
}

func (p peeker) Write(func(fd uintptr) bool) error {
	return p.conn.fail("raw-write", errors.ErrUnsupported)
}
