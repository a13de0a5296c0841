// Package cache is a typed read-through cache on a [redisbatch.Client]. It works
// in batches, across a cluster and across processes.
//
// Give [New] a [Config] whose Load reads keys from your source of truth. Read with
// [Cache.GetMany], and call [Cache.Invalidate] after you change the source. While a key
// is being loaded, Redis holds a lease under it, which tells other callers to wait.
//
// # Promises
//
//  1. Hits cost one round trip per node. The misses for which a call gets the
//     lease go to Load together, without waiting for other calls' loads, and are
//     stored before the call returns.
//  2. A missing key is loaded once, however many batches and processes ask for
//     it. Waiting for another's load is bounded, and leaves time for one's own.
//  3. Once [Cache.Invalidate] has returned nil, no load that began earlier
//     reaches the cache or a call that began later, in any process.
//  4. One caller's cancellation does not fail another. A load that fails or
//     panics leaves nobody waiting. Rows that it returns along with an error are
//     cached; the keys that it leaves out are errors, unless the error is
//     [RowErrors]. Each caller gets its own value.
//  5. A value that does not decode is a miss, and is replaced. A key of another
//     Redis type is loaded and left alone. Keys whose node is down or slow come
//     from Load.
//  6. Whether Load is slow or Redis is down, full or slow, a Cache has at most
//     two loads of a key under way. A load without a lease is shared only by
//     calls that began before it did. A Load that has run past LoadTimeout does
//     not count, nor does one that is itself waiting for the Cache.
//  7. Nobody waits for a lease that no value will replace: one whose value could
//     not be stored, or one that the waiter's own Load holds.
//  8. A reload never removes the cached value. Readers keep hitting during
//     a [Cache.Refresh], and after one that failed.
//  9. With no RedisTimeout, the cache gives up on a node because it is silent, not
//     because a batch is large. Repeated keys cost nothing.
//  10. With [Config.Local], a Cache sees its own writes and invalidations at
//     once, and others' within about a round trip. An entry is served from
//     memory only while its node has been heard from in the last second. So in
//     another Cache with Local, promise 3 holds from then on, not at once.
//  11. A hit gives what Load gave. With the default codec, a value comes back
//     unaltered, or else is not cached and OnError says why. [New] refuses a type
//     of which JSON would drop a field, and an entry in which a field has another
//     name is a miss.
//  12. A Load carries the context of one call, and gets only keys that this call
//     asked for.
//  13. [Cache.Close] leaves nothing behind: no lease, no reload, no goroutine.
//
// Promise 3 holds on any Client, as the cache reads from primaries. But a failover
// can lose an Invalidate, as it can any write.
//
// Promise 11 does not count these as alterations: a nil slice or map for an empty
// one, a float64 for a number up to 2^53 in an interface, a time's location, the
// spelling of a json.RawMessage, and fields tagged `json:"-"`. A type with JSON or
// text methods is compared by its Equal method if it has one, and its unexported
// fields by their encoding.
//
// # Leases
//
// A miss stores a lease under the key: a marker with a fresh random token.
// Whoever finds a lease waits. The fill, which stores the loaded value, replaces
// the lease only if it is still there, and Invalidate deletes it. So this
// schedule is safe:
//
//	reader                    writer
//	takes lease T
//	Load reads v1
//	                          writes v2 to the source
//	                          Invalidate deletes T
//	fill finds no T: no store
//
// A reload takes a lease that carries the old value, so readers need not wait.
//
// # Stored format
//
// A stored value is the codec's bytes, so other programs can read it. Reserved
// entries start with the bytes C1 00 72 62, followed by:
//
//	L, a token                 a lease
//	N                          the key is absent from the source
//	V, a payload               a value that itself starts with those four bytes
//	T, stored, retry, failures, then a value or N entry
//	                           an entry with its age; only with RefreshAfter
//	R, a token, until, expires, then a value, N or T entry
//	                           the lease of a reload that is under way
//
// A token is 16 random bytes. A time is 8 big-endian bytes of Unix milliseconds,
// or 0 for none. No reload starts before retry, and failures is one byte that
// counts those that failed. An R lease runs out at until, and the entry inside it
// is not served from expires on.
//
// Any other reserved entry is a miss, as T and R are to the first release. Every
// later release will read this format.
package cache
