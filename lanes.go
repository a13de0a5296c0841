package redisbatch

import (
	"runtime"
	"slices"
	"sync"
	"time"
)

// maxLanes bounds the pipelines that one set of lanes has on the wire, and with
// them the goroutines, connections and bytes that a stuck node can hold.
const maxLanes = 8

// lanes carries chunks to one node. A lane is a goroutine that sends what is
// queued as one pipeline, again and again, and ends when the queue is empty.
//
// Few lanes are best when the CPU is the limit, because fuller pipelines save
// system calls; many are best when the network is. So the scheduler decides:
// one new lane at a time is on its way, and it takes whatever has queued up by
// the time it gets to run. On an idle CPU that is at once. There is no timer.
type lanes struct {
	topology *topology
	node     *node

	mu       sync.Mutex
	queue    []*chunk
	running  int  // including the one that is starting
	starting bool // a lane has been started and has not yet looked at the queue
}

func (l *lanes) submit(k *chunk) {
	l.mu.Lock()
	l.queue = append(l.queue, k)
	l.startLane()
	l.mu.Unlock()
}

// remove takes k out of the queue, if it is still there.
func (l *lanes) remove(k *chunk) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.Index(l.queue, k); i >= 0 {
		l.queue = slices.Delete(l.queue, i, i+1)
	}
}

func (l *lanes) busy() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.running > 0
}

// startLane needs l.mu held.
func (l *lanes) startLane() {
	if !l.starting && l.running < maxLanes {
		l.starting = true
		l.running++
		go l.run(l.running > 1)
	}
}

func (l *lanes) run(crowded bool) {
	growStack()
	if crowded {
		runtime.Gosched() // let the callers that are ready to run join this pipeline
	}
	chunks := make([]*chunk, 0, 32)
	l.mu.Lock()
	l.starting = false
	for len(l.queue) > 0 {
		chunks = l.take(chunks[:0])
		if len(l.queue) > 0 {
			l.startLane()
		}
		l.mu.Unlock()
		l.carry(chunks)
		l.mu.Lock()
	}
	l.running--
	l.mu.Unlock()
}

// growStack gives a new goroutine the stack that go-redis will need, while there
// is nothing on it to move. Left to grow by itself it is copied several times,
// which is a tenth of the cost of a small call.
//
//go:noinline
func growStack() {
	var frame [8 << 10]byte
	runtime.KeepAlive(&frame)
}

// take moves one pipeline's worth from the queue to chunks. It needs l.mu held.
func (l *lanes) take(chunks []*chunk) []*chunk {
	opts := l.topology.opts
	keys, bytes := 0, 0
	for _, k := range l.queue {
		keys, bytes = keys+len(k.items), bytes+k.bytes
		if len(chunks) > 0 && (keys > opts.MaxKeysPerPipeline || bytes > opts.MaxBytesPerPipeline) {
			break
		}
		chunks = append(chunks, k)
	}
	l.queue = slices.Delete(l.queue, 0, len(chunks))
	return chunks
}

// carry sends chunks as one pipeline and gives them back.
func (l *lanes) carry(chunks []*chunk) {
	for _, k := range chunks {
		if !k.queuedAt.IsZero() {
			k.queueWait.Store(max(int64(time.Since(k.queuedAt)), 1))
		}
	}
	down, err := l.topology.send(l.node, chunks)
	for _, k := range chunks {
		k.giveBack(err, down)
	}
	if down {
		l.node.small.failQueue(err)
		l.node.bulk.failQueue(err)
	}
}

// failQueue gives every queued chunk back unsent, so that each does not wait
// out a timeout of its own.
func (l *lanes) failQueue(err error) {
	l.mu.Lock()
	queue := l.queue
	l.queue = nil
	l.mu.Unlock()
	for _, k := range queue {
		k.giveBack(err, true)
	}
}
