package redisbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// Ping asks every primary at once whether it serves, which also connects to it. The
// error wraps a [*NodeError] for each that has not answered when ctx ends, or that
// says it is loading or busy. The user need not be allowed to run PING.
func (c *Client) Ping(ctx context.Context) error {
	if err := c.awaitTable(ctx, time.Now()); err != nil {
		errs := []error{err}
		if ctx.Err() != nil && !c.table.Loaded() { // The cause names no node, so name the seeds.
			for n := range c.table.Roles() {
				errs = append(errs, &NodeError{n.Addr, ctx.Err()})
			}
		}
		return errors.Join(errs...)
	}
	var primaries []*topology.Node
	for n, role := range c.table.Roles() {
		if role == topology.Primary {
			primaries = append(primaries, n)
		}
	}
	slices.SortFunc(primaries, func(a, b *topology.Node) int { return cmp.Compare(a.Addr, b.Addr) })
	errs := make([]error, len(primaries))
	var asking sync.WaitGroup
	for i, n := range primaries {
		asking.Go(func() { errs[i] = ping(ctx, n) })
	}
	asking.Wait()
	return errors.Join(errs...)
}

func ping(ctx context.Context, n *topology.Node) error {
	replies, err := n.Ask(ctx, []string{"ping"})
	if failure, ok := errors.AsType[*topology.Error](err); ok {
		return &NodeError{n.Addr, failure.Err}
	} else if err != nil {
		return fmt.Errorf("redisbatch: %w", err)
	}
	if reply := replies[0][0]; reply.Kind == resp.Error && errorreply.Code(string(reply.Data)) != "NOPERM" {
		return &NodeError{n.Addr, errorreply.New(string(reply.Data))}
	}
	return nil
}
