package lane

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/testing/bubble"
)

// An okSender answers OK to each request, which must be one command.
type okSender struct{}

func (okSender) DropIdle() {}

func (okSender) Send(p *Pipeline) (Outcome, error) {
	for i := range p.Len() {
		p.Release(i, 1)
		if _, err := io.WriteString(p, okReply); err != nil {
			return Broken, err
		}
	}
	return Answered, nil
}

// An ending is a context that ends once it has been looked at so many times.
type ending struct {
	context.Context
	looks int
}

func (e *ending) Err() error {
	if e.looks--; e.looks < 0 {
		return context.Canceled
	}
	return nil
}

func TestABackgroundChunksContextMayEndAtAnyMoment(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := NewNode(Transport{Sender: okSender{}}, &Config{}, func() {})
		defer n.Close(io.EOF)
		outcomes := map[Outcome]bool{}
		for looks := range 10 {
			c := &Chunk{Request: pingRequest, Commands: 1, Items: 1, Background: true, Context: &ending{t.Context(), looks}, Caller: NewCaller()}
			n.Submit(c, time.Now())
			synctest.Wait()
			assert.True(t, c.Back())
			outcomes[c.Outcome] = true
		}
		assert.Equal(t, map[Outcome]bool{Withdrawn: true, Answered: true}, outcomes)
	})
}
