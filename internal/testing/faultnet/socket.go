package faultnet

import (
	"net"
	"strings"
	"sync/atomic"
	"syscall"
)

// A socket is a conn whose base is a real one.
type socket struct{ *conn }

// SyscallConn lets a client check the health of an idle connection, as it does
// for a plain one. Bytes that are moved through it escape the faults.
func (s socket) SyscallConn() (syscall.RawConn, error) {
	raw, err := s.Conn.(syscall.Conn).SyscallConn()
	return peeker{raw}, err
}

// A peeker reads without the socket's read lock, which a downlink holds.
type peeker struct{ syscall.RawConn }

func (p peeker) Read(f func(fd uintptr) (done bool)) error {
	done := false
	if err := p.Control(func(fd uintptr) { done = f(fd) }); err != nil || done {
		return err
	}
	return syscall.EAGAIN
}

// A refusal is the base connection to a server that is at maxclients. The server
// has written its error and hung up, so only the first write seems to succeed.
type refusal struct {
	net.Conn // for addresses and deadlines
	reply    *strings.Reader
	written  atomic.Bool
}

func newRefusal() *refusal {
	unused, _ := net.Pipe()
	return &refusal{Conn: unused, reply: strings.NewReader("-ERR max number of clients reached\r\n")}
}

func (r *refusal) Read(p []byte) (int, error) { return r.reply.Read(p) }

func (r *refusal) Write(p []byte) (int, error) {
	if r.written.Swap(true) {
		return 0, &net.OpError{Op: "write", Net: "tcp", Err: syscall.EPIPE}
	}
	return len(p), nil
}
