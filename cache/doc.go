// Package cache is a typed read-through cache on a [redisbatch.Client]. It works
// in batches, across a cluster and across processes.
//
// Give [New] a way to name keys, a TTL, and a Load that reads your source of truth:
//
//	users, err := cache.New(client, cache.Config[int, User]{
//		Key:        func(id int) string { return "user:v1:" + strconv.Itoa(id) },
//		TTL:        time.Hour,
//		Load:       queryUsers, // func(ctx, ids []int) (map[int]User, error)
//		MergeLoads: true,       // one query may serve many calls
//	})
//	...
//	defer users.Close()
//
//	user, found, err := users.Get(ctx, 42)
//
// Read with [Cache.Get] and [Cache.GetMany], or pass the loader with the call to
// [Cache.GetOrLoad]. After you change the source, call [Cache.Invalidate]. The manual,
// docs/cache.md, says when to merge loads, and has the stored format.
//
// # Promises
//
// While a key is being loaded, Redis holds a lease under it, which tells other callers to
// wait. The loaded value replaces the lease only if it is still there, and Invalidate
// deletes it.
//
//  1. Hits cost one round trip per node. The misses for which a call gets the
//     lease go to Load together, without waiting for other calls' loads, and are
//     stored before the call returns.
//  2. A missing key is loaded once, however many batches and processes ask for
//     it. Waiting for another's load is bounded, and leaves time for one's own.
//  3. Once [Cache.Invalidate] has returned nil, no load that began earlier
//     reaches the cache or a call that began later, in any process.
//  4. One caller's cancellation does not fail another. A load that fails or
//     panics leaves nobody waiting. Rows that it returns beside an error are neither
//     served nor cached, unless the error is [RowErrors]. A row that was not asked for
//     is matched by its name, or else reported, and then that load caches no absence.
//     Each caller gets its own value.
//  5. A value that does not decode is a miss, and is replaced. A key of another
//     Redis type is loaded and left alone. Keys whose node is down or slow come
//     from Load.
//  6. Whether Load is slow or Redis is down, full or slow, a Cache has at most
//     two loads of a key under way. A load without a lease is shared only by
//     calls that began before it did. A Load that has run past LoadTimeout does
//     not count, nor does one that is itself waiting for the Cache. If a row can be
//     neither encoded nor copied, each caller loads its own.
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
//  11. The caller who loads a value gets what a hit would give. With the default
//     codec, a value comes back unaltered, or else is not cached and OnError says
//     why. [New] refuses a type of which JSON would drop a field, and an entry that
//     lacks a field which JSON would have written is a miss. Two unequal keys that
//     meet under one name are errors.
//  12. Unless [Config.MergeLoads] is set, a Load carries the context of one call, and
//     gets only keys that this call asked for.
//  13. [Cache.Close] leaves nothing behind: no lease, no reload, no goroutine.
//  14. An Invalidate that Redis did not take is not forgotten. The Cache stops serving
//     those keys, up to 100,000 of them, and deletes them when it can. A Refresh that
//     returns nil leaves no older value behind.
//  15. Waiting pays. Nobody waits in turn for loads that store nothing: after two
//     leases of a key, a call loads it without one. A queue of loads that is too long
//     serves those that can still finish.
//
// Promise 3 holds on any Client, as the cache reads from primaries. But a failover
// can lose an Invalidate, as it can any write.
//
// Promise 11 does not count these as alterations: a nil slice or map for an empty
// one, a float64 for a number up to 2^53 in an interface, a time's location, the
// spelling of a json.RawMessage, and fields tagged `json:"-"`.
package cache
