// Package redisbatch reads and writes thousands of keys on Redis Cluster in one
// round trip per node, on the go-redis client that you already have. Each item
// gets a status that stays true while slots move and nodes die.
//
// # Reading and writing
//
// [New] wraps a cluster, standalone or Sentinel client. [Client.GetMany],
// [Client.PutMany] and [Client.DeleteMany] do one thing to many keys.
// [Client.Do] takes any mix of [Op], including conditional writes such as
// [PutIfAbsent] and [PutIfEqual]. Each returns one [Result] for each input, at
// the input's index, even when it also returns an error.
//
// # Handling failures
//
// A batch is not a transaction: a bad item, a forbidden key or a sick node fails
// only its own items. The call's error is nil exactly when no item is [Failed]
// or [Unknown]; [NotFound] and [Conflict] are answers, and a failure is never
// reported as either.
//
// A write is sent at most once, whatever retry options go-redis has, unless the
// server said that it did not run it. If its reply is lost it is Unknown, and
// the later ops on its key fail unsent. Reads are retried, and resharding is
// followed. [Retryable] tells which items are worth sending again, and
// [NodeError] names the node. No error's text holds a key or a value.
//
// # Keeping to a deadline
//
// A call returns promptly when its context ends, even if a node is frozen, and
// keeps what the other nodes have answered. After that the caller may change its
// slices, and the results stay as they are.
//
// # Making batches cheaper
//
// Concurrent calls on one [Client] share pipelines, with nothing to configure.
// Keys in one slot share a command: [SpreadTags] gives a [TagSet] that puts any
// keys in a few slots.
//
// # Observing, caching and testing
//
// [Hooks] reports each call and each exchange with a node, and the module
// [github.com/redisbatch/redisbatch/otelbatch] turns that into OpenTelemetry
// spans and metrics. Package [github.com/redisbatch/redisbatch/cache] is a
// typed read-through cache. Package
// [github.com/redisbatch/redisbatch/clustertest] is an in-process cluster
// whose nodes can be stopped, frozen and resharded.
package redisbatch
