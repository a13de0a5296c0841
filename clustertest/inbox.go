package clustertest

import (
	"io"
	"sync"
	"time"
)

// An inbox holds what a client has sent until its session reads it. It has no
// limit, because a client writes a whole pipeline before it reads any reply.
type inbox struct {
	beforeWait func()          // called when Read is about to block
	abandoned  <-chan struct{} // once closed, Read does not block
	arrived    chan struct{}   // holds a token when packets or ended has changed

	current packet // belongs to the reader

	mu      sync.Mutex
	packets []packet
	ended   bool
}

type packet struct {
	data []byte
	due  time.Time
}

// put adds data, which is not to be read before due.
func (in *inbox) put(data []byte, due time.Time) {
	in.mu.Lock()
	in.packets = append(in.packets, packet{data, due})
	in.mu.Unlock()
	notify(in.arrived)
}

// end makes Read return io.EOF once everything has been read.
func (in *inbox) end() {
	in.mu.Lock()
	in.ended = true
	in.mu.Unlock()
	notify(in.arrived)
}

func (in *inbox) hasEnded() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.ended
}

func (in *inbox) Read(p []byte) (int, error) {
	for len(in.current.data) == 0 {
		if ended := in.advance(); ended {
			return 0, io.EOF
		}
		if len(in.current.data) == 0 {
			in.beforeWait()
			<-in.arrived
		}
	}
	if wait := time.Until(in.current.due); wait > 0 {
		in.beforeWait()
		select {
		case <-time.After(wait):
		case <-in.abandoned:
			return 0, io.EOF
		}
	}
	n := copy(p, in.current.data)
	in.current.data = in.current.data[n:]
	return n, nil
}

// advance makes the next packet current, if there is one. It reports whether
// there is none and never will be.
func (in *inbox) advance() (ended bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.packets) == 0 {
		return in.ended
	}
	in.current, in.packets[0] = in.packets[0], packet{}
	in.packets = in.packets[1:]
	return false
}

// notify leaves a token in a channel of capacity one, unless one is there.
func notify(tokens chan<- struct{}) {
	select {
	case tokens <- struct{}{}:
	default:
	}
}
