package cache

import (
	"sync/atomic"
	"time"
)

// Stats counts what a [Cache] has done since it was made.
type Stats struct {
	Hits   uint64 // keys whose value or absence was there at a call's first look
	Misses uint64 // all other keys asked for

	LocalHits uint64 // those of Hits that came from the process's memory

	Loads      uint64 // calls of Load
	LoadedKeys uint64 // keys given to Load
	LoadErrors uint64 // calls of Load that failed, panicked or timed out

	Waits         uint64 // keys for which a call found another's lease, or shared another's load
	RejectedFills uint64 // loaded keys not stored because their lease was gone

	RedisErrors uint64 // keys for which a call to Redis failed
	CodecErrors uint64 // values that did not encode or decode
}

type counters struct {
	redisHits, localHits, misses, loads, loadedKeys, loadErrors, waits, rejectedFills, redisErrors, codecErrors atomic.Uint64
}

func (n *counters) snapshot() Stats {
	localHits := n.localHits.Load()
	return Stats{
		Hits:          n.redisHits.Load() + localHits,
		Misses:        n.misses.Load(),
		LocalHits:     localHits,
		Loads:         n.loads.Load(),
		LoadedKeys:    n.loadedKeys.Load(),
		LoadErrors:    n.loadErrors.Load(),
		Waits:         n.waits.Load(),
		RejectedFills: n.rejectedFills.Load(),
		RedisErrors:   n.redisErrors.Load(),
		CodecErrors:   n.codecErrors.Load(),
	}
}

// LoadInfo describes a call of Load that has ended.
type LoadInfo struct {
	Keys     int // how many it was given
	Duration time.Duration
	Err      error // also set if it failed only some rows, panicked or timed out
	Reason   LoadReason
}

// LoadReason says why Load was called. It is fit to be a metric's label.
type LoadReason string

const (
	// LoadMiss is a load of keys that were not cached.
	LoadMiss LoadReason = "miss"
	// LoadUnleased is a load whose rows are not stored: Redis was down, full or
	// slow, others' loads took too long or stored nothing, the keys hold another type
	// or are yet to be invalidated, or the Cache is closed.
	LoadUnleased LoadReason = "unleased"
	// LoadRefresh is a load for [Cache.Refresh].
	LoadRefresh LoadReason = "refresh"
	// LoadRefreshAfter is a reload in the background, for [Config.RefreshAfter].
	LoadRefreshAfter LoadReason = "refresh_after"
)
