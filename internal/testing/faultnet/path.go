package faultnet

import (
	"math/rand/v2"
	"sync"
	"time"
)

// minRetransmit is the least time that Linux waits before it sends a packet again.
const minRetransmit = 200 * time.Millisecond

// A path is the distance between the client and one address.
type path struct {
	mu              sync.Mutex
	latency, jitter time.Duration // of a round trip
	sendDelay       time.Duration // on the way out alone
	loss            float64
	random          *rand.Rand // decides what is lost

	// Jitter is a function of these and of the time. So it does not depend on the order in which
	// goroutines run, and a client that sends more packets than another still meets the same.
	jitterSeed  uint64
	jitterSince time.Time
}

func (p *path) change(f func(*path)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f(p)
}

// out draws the time that a packet takes to the server.
func (p *path) out() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sendDelay + p.oneWay(0)
}

// back draws the time that a packet takes to the client.
func (p *path) back() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.oneWay(1)
}

// oneWay needs mu.
func (p *path) oneWay(direction uint64) time.Duration {
	delay := p.latency / 2
	if p.jitter > 1 {
		moment := rand.NewPCG(p.jitterSeed, uint64(time.Since(p.jitterSince))<<1|direction)
		delay += time.Duration(moment.Uint64() % uint64(p.jitter/2))
	}
	if p.loss > 0 && p.random.Float64() < p.loss {
		delay += p.latency + minRetransmit
	}
	return delay
}

// longest returns the longest round trip in which nothing is lost.
func (p *path) longest() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sendDelay + p.latency + p.jitter
}
