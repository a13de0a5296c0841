package faultnet

import "sync"

// A fuse blows once a number of bytes have passed in one direction.
type fuse struct {
	mu      sync.Mutex
	armed   bool
	left    int
	nextGap func() int // the bytes until it blows again; nil if it blows once
}

func (f *fuse) arm(bytes int, nextGap func() int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.armed, f.left, f.nextGap = true, max(bytes, 0), nextGap
}

func (f *fuse) disarm() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.armed = false
}

// admit returns how many of n bytes may pass. Fewer than n means that the fuse
// blew.
func (f *fuse) admit(n int) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.armed {
		return n
	}
	if n <= f.left {
		f.left -= n
		return n
	}
	admitted := f.left
	if f.armed = f.nextGap != nil; f.armed {
		f.left = max(f.nextGap(), 0)
	}
	return admitted
}
