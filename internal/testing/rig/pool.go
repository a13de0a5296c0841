package rig

import (
	"sync"
	"testing"

	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

// shared holds the real clusters that no test is using. A new one takes over
// two seconds to start, and a used one milliseconds to reset.
var shared pool

// SharedReal lends t a real cluster as described at [Each]. No other test uses
// it until t ends. Then it is reset for the next, or closed if it cannot be, as
// when a node was stopped or added. Do not close it.
func SharedReal(t *testing.T) *realcluster.Cluster {
	t.Helper()
	c := shared.take()
	if c == nil {
		c = startReal(t, realcluster.Config{Primaries: primaries})
		c.ResetCounts()
	}
	t.Cleanup(func() {
		if err := c.Reset(); err != nil {
			t.Logf("not reusing the cluster: %v", err)
			c.Close()
			return
		}
		shared.put(c)
	})
	return c
}

type pool struct {
	mu   sync.Mutex
	idle []*realcluster.Cluster
}

// take returns an idle cluster, or nil.
func (p *pool) take() *realcluster.Cluster {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return nil
	}
	c := p.idle[0]
	p.idle = p.idle[1:]
	return c
}

func (p *pool) put(c *realcluster.Cluster) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, c)
}

func (p *pool) close() {
	for c := p.take(); c != nil; c = p.take() {
		c.Close()
	}
}
