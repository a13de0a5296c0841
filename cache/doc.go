// Package cache is a typed read-through cache on a [redisbatch.Client]. It works
// in batches, across a cluster and across processes.
//
// # Promises
//
//  1. Hits cost one round trip per node. The misses that a call leases go to
//     Load together, before it waits for anyone else's, and are stored before it
//     returns.
//  2. A missing key is loaded once, however many batches and processes ask for
//     it. Waiting for another's load is bounded, and leaves time for one's own.
//  3. Once [Cache.Invalidate] has returned nil, no load that began earlier
//     reaches the cache or a call that began later, in any process.
//  4. One caller's cancellation does not fail another. A load that fails or
//     panics strands nobody. Rows that it returns along with an error are
//     cached; the keys that it leaves out are errors, never absences. Each
//     caller gets its own value.
//  5. A value that does not decode is a miss, and is replaced. A key of another
//     Redis type is loaded and left alone. Keys whose node is down or slow come
//     from Load.
//
// Promise 3 needs reads to go to primaries, so give the cache a Client without
// ReadFromReplicas. A failover can lose an Invalidate, as it can any write.
//
// # Leases
//
// A miss stores a lease under the key, with a fresh random token. Whoever finds
// a lease waits. The fill replaces the lease only if it is still there, and
// Invalidate deletes it. So this schedule is safe:
//
//	reader                    writer
//	takes lease T
//	Load reads v1
//	                          writes v2 to the source
//	                          Invalidate deletes T
//	fill finds no T: no store
//
// # Stored format
//
// A stored value is the codec's bytes, so other programs can read it. Reserved
// values start with the bytes C1 00 72 62, followed by:
//
//	L and 16 random bytes   a lease
//	N                       the key is absent from the source
//	V and a payload         a value that itself starts with those four bytes
//
// Any other reserved value is a miss. Every later release will read this format.
package cache
