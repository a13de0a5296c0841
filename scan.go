package redisbatch

import (
	"context"
	"iter"
	"time"

	"github.com/redisbatch/redisbatch/internal/scan"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// ScanOptions says which keys [Client.Scan] yields. The zero value means all.
type ScanOptions struct {
	Match string // a glob pattern, as SCAN takes it
	Type  string // such as "string" or "hash", as TYPE names it
	Count int    // about how many keys a server looks at for one page; default 1,000, or more on a very large cluster
}

// Scan yields pages of keys from all primaries at once. Every key that exists from
// the scan's start to its end is yielded at least once, through resharding,
// failover and restarts, or else the last thing yielded is an error. A key may be
// yielded twice, and one that is created or deleted meanwhile may or may not be.
//
// No page is empty, and the caller may keep it. Scan reads two pages ahead on each
// primary, and then waits, so the loop may take its time, use the Client or stop
// early. It waits 5 s for a node that is down, 30 s if the node has a replica, and
// a minute with Sentinel.
func (c *Client) Scan(ctx context.Context, opts ScanOptions) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		if err := c.walk(ctx, opts, func(keys []string) bool { return yield(keys, nil) }); err != nil {
			yield(nil, err)
		}
	}
}

func (c *Client) walk(ctx context.Context, opts ScanOptions, yield func(keys []string) bool) error {
	if opts.Count < 0 {
		return wire.Invalid("ScanOptions.Count is negative")
	}
	if err := c.awaitTable(ctx, time.Now()); err != nil {
		return err
	}
	cfg := scan.Config{
		Table: c.table, Match: opts.Match, Type: opts.Type, Count: opts.Count,
		TypesOf: c.typesOf, ErrUnsettled: ErrMoved, ErrOneNode: errClusterNode,
	}
	if c.viaSentinel {
		cfg.Patience = time.Minute // By default, Sentinel begins a failover after 30 s.
	}
	if err := scan.Walk(ctx, cfg, yield); err != nil {
		return publicError(ctx, err)
	}
	return nil
}

// typesOf asks primaries, since a replica says "none" for a key that has migrated.
func (c *Client) typesOf(ctx context.Context, keys []string) ([]string, error) {
	ops := make([]Op, len(keys))
	for i, key := range keys {
		ops[i] = Command("TYPE", key)
		ops[i].op.Kind = wire.PrimaryCommand
	}
	results, err := c.Do(ctx, ops)
	types := make([]string, len(keys))
	for i, result := range results {
		types[i] = string(result.Reply.Bytes())
	}
	return types, err
}

// DeleteMatching deletes the keys, of any type, that [Client.Scan] yields for a
// glob pattern, and returns how many it deleted. If the error is nil, no key is
// left that matched from the call's start on. Otherwise some may be, deleted may be
// too low, and it is safe to call again. An empty pattern is [ErrInvalid]: "*"
// matches every key.
func (c *Client) DeleteMatching(ctx context.Context, pattern string) (deleted int, err error) {
	if pattern == "" {
		return 0, wire.Invalid(`the pattern is empty; "*" matches every key`)
	}
	for keys, err := range c.Scan(ctx, ScanOptions{Match: pattern}) {
		if err != nil {
			return deleted, err
		}
		results, err := c.DeleteMany(ctx, keys)
		for _, result := range results {
			if result.Status == OK {
				deleted++
			}
		}
		if err != nil {
			return deleted, err
		}
	}
	return deleted, nil
}
