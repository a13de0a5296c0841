package lane

import "github.com/redisbatch/redisbatch/internal/callback"

// These are former names, for the packages that have yet to take the new ones.
// Chunk.Pinned and Chunk.Began go with them.
var (
	Unreachable, Silent, Gone = Down, Down, Down
	Stale, TooQuiet           = Recalled, Skipped

	ErrPanic = callback.ErrPanic
	Protect  = callback.Protect
)
