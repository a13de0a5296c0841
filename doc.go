// Package redisbatch reads and writes thousands of keys on Redis Cluster in one
// round trip per node. Each item gets a status that stays true while slots move,
// nodes die and load peaks.
//
// # Connecting
//
// [OpenURL] takes the URL of a cluster, a single server or Sentinel, and [Open] and
// [OpenUniversal] take go-redis's options. Their Client keeps connections of its own,
// which is the faster and sturdier way. [New] sends everything through a go-redis
// client that you already have, for when you need its hooks or its pools.
//
// In a service, [Client.Ping] is the readiness check, [Client.Stats] has the gauges,
// and [Client.Close] lets the calls under way finish.
//
// # Reading and writing
//
// [Client.GetMany], [Client.PutMany] and [Client.DeleteMany] do one thing to many
// keys. [Client.Do] takes any mix of [Op]: conditional writes such as
// [PutIfAbsent], a [Command] that takes its key first, a [Script], or an [Eval] or
// [Atomic] on keys of one slot. Each method returns one [Result] for each input, at the
// input's index, even when it also returns an error. [Client.DoOne] is for a single op,
// and [Client.Scan] lists keys.
//
// # Handling failures
//
// A batch is not a transaction: a bad item, a forbidden key or a sick node fails
// only its own items. The call's error is nil exactly when no item is [Failed]
// or [Unknown]. [NotFound] and [Conflict] are answers, and a failure is never
// reported as either.
//
// A write is sent at most once, whatever retry options go-redis has, unless the
// server said that it did not run it. If its reply is lost it is Unknown, and
// the ops on its key that had not been sent yet fail. Reads are retried, and
// redirects are followed. [Retryable] tells which items are worth sending again,
// and [NodeError] names the node. No error's text holds a key or a value.
//
// # Keeping to a deadline
//
// A call returns promptly when its context ends, even if a node is frozen, and
// keeps the replies that have arrived. After that the caller may change its
// slices, and the results stay as they are.
//
// Give calls a deadline. An overloaded node then spends its time on those that can
// still finish, and the rest fail with [ErrShed]. A node that has long been silent
// is not waited for, and its items fail with [ErrSkipped].
//
// # Making batches cheaper
//
// Concurrent calls on one [Client] share pipelines, with nothing to configure.
// Keys in one slot share a command: [SpreadTags] gives a [TagSet] that puts any
// keys in a few slots.
//
// # Observing, caching and testing
//
// [Hooks] reports each call, and each pipeline that it sends to a node.
// The module [github.com/redisbatch/redisbatch/otelbatch]
// turns that into OpenTelemetry spans and metrics.
//
// Package [github.com/redisbatch/redisbatch/cache] is a typed read-through cache.
// For a cache of your own, [Client.Track] reports the keys that change.
//
// Package [github.com/redisbatch/redisbatch/clustertest] is an in-process cluster
// whose nodes can be stopped, frozen and resharded.
package redisbatch
