package direct

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/auth"
)

// credentials follows a streaming provider, with one subscription from the first
// dial until Close.
type credentials struct {
	provider   auth.StreamingCredentialsProvider
	generation atomic.Uint64

	turn chan struct{} // holds a token while a login calls the provider, which may call OnNext

	mu          sync.Mutex
	latest      auth.Credentials
	cancel      context.CancelFunc // of the subscription's context; nil until there is one
	unsubscribe auth.UnsubscribeFunc
	closed      bool
}

// current returns the newest credentials and their generation.
func (c *credentials) current(ctx context.Context) (username, password string, generation uint64, err error) {
	if err := c.subscribe(ctx); err != nil {
		return "", "", 0, err
	}
	c.mu.Lock()
	latest := c.latest
	generation = c.generation.Load()
	c.mu.Unlock()
	username, password = latest.BasicAuth()
	return username, password, generation, nil
}

// subscribe calls the provider unless that has been done. If the provider is still
// busy when login ends, the next login calls it again.
func (c *credentials) subscribe(login context.Context) (err error) {
	select {
	case c.turn <- struct{}{}:
	case <-login.Done():
		return login.Err()
	}
	endTurn := sync.OnceFunc(func() { <-c.turn })
	defer endTurn()
	c.mu.Lock()
	subscribed := c.cancel != nil
	c.mu.Unlock()
	if subscribed || login.Err() != nil {
		return login.Err()
	}

	ctx, cancel := context.WithCancel(context.WithoutCancel(login)) // a subscription outlives its login
	inTime := context.AfterFunc(login, func() { cancel(); endTurn() })
	var first auth.Credentials
	var unsubscribe auth.UnsubscribeFunc
	listener := &listener{c} // a new one each time, so that ending one subscription cannot end another
	if provider, ok := c.provider.(auth.ContextStreamingCredentialsProvider); ok {
		first, unsubscribe, err = provider.SubscribeWithContext(ctx, listener)
	} else {
		first, unsubscribe, err = c.provider.Subscribe(listener)
	}
	if err != nil {
		return fmt.Errorf("subscribing to the credentials: %w", err)
	}

	c.mu.Lock()
	keep := inTime() && !c.closed
	if keep {
		c.cancel = cancel
		c.unsubscribe = unsubscribe
		if c.latest == nil { // OnNext may already have brought newer ones
			c.latest = first
		}
	}
	c.mu.Unlock()
	if keep {
		return nil
	}
	if unsubscribe != nil {
		_ = unsubscribe() // the login has been abandoned, so there is nobody to tell
	}
	return redis.ErrClosed
}

// A listener is one subscription to the provider.
type listener struct{ *credentials }

// OnNext implements auth.CredentialsListener.
func (c *listener) OnNext(next auth.Credentials) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.latest = next
	c.generation.Add(1)
}

// OnError implements auth.CredentialsListener. The last credentials stay in use,
// and if they have expired the server says so.
func (*listener) OnError(error) {}

func (c *credentials) close() error {
	c.mu.Lock()
	unsubscribe := c.unsubscribe
	if c.cancel != nil {
		defer c.cancel()
	}
	c.unsubscribe = nil
	c.closed = true
	c.mu.Unlock()
	if unsubscribe == nil {
		return nil
	}
	return unsubscribe()
}
