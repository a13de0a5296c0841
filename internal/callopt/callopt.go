// Package callopt carries the settings that the module's other packages may put
// on one call, and that are not part of the public API.
package callopt

import (
	"context"
	"time"
)

// Options are the settings of one call. The zero value changes nothing.
type Options struct {
	// PrimaryOnly keeps the call's reads off replicas, whatever its Client prefers.
	PrimaryOnly bool

	// MaxSilence fails a node's items, with no further attempt, once they have waited
	// this long without a byte from the node. Other nodes' items go on. 0 is no limit.
	MaxSilence time.Duration
}

type key struct{}

// With returns a context that gives opts to the calls that are made with it.
func With(ctx context.Context, opts Options) context.Context {
	return context.WithValue(ctx, key{}, opts)
}

// From returns the Options of ctx.
func From(ctx context.Context) Options {
	opts, _ := ctx.Value(key{}).(Options)
	return opts
}
