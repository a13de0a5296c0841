// Package clustertest runs a Redis Cluster inside the test process.
//
// Each node listens on a loopback port, owns a share of the slots, and answers
// CROSSSLOT, MOVED, ASK and TRYAGAIN as Redis 7 does, in RESP2 or RESP3. The
// commands themselves are run by miniredis. A cluster starts in about a
// millisecond and needs no server binary:
//
//	cluster := clustertest.Run(t, 3)
//	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})
//
// A node is named by its index in [Cluster.Addrs], and [Cluster.NodeOf] tells
// which one owns a key.
//
// # Virtual time
//
// On a [Network] the connections are in memory, so the cluster and its clients
// can run inside [testing/synctest.Test], where waiting takes no time:
//
//	cluster := new(clustertest.Network).Run(t, 3)
//	options := &redis.ClusterOptions{Addrs: cluster.Addrs(), Dialer: cluster.Dial}
//
// The clock moves only while every goroutine waits, so a loop of calls needs a
// sleep or a [Cluster.Delay] to get anywhere in time.
//
// # Resharding
//
// [Cluster.MoveSlot] hands a slot over in one step, and [Cluster.AddPrimary]
// makes somewhere new to hand it to. [Cluster.BeginMigration] and
// [Cluster.MigrateKeys] hold a slot half-way, where clients meet ASK and
// TRYAGAIN. All are safe while clients are busy: no write is lost.
//
// # Faults
//
// [Cluster.Stop] makes a node refuse connections, [Cluster.Freeze] makes it
// hang, and [Cluster.Delay] makes it slow. [Cluster.LoseReplies] makes it run
// commands without answering, and [Cluster.Refuse] makes it answer with an
// error. [Cluster.CommandCount] and [Cluster.ErrorCount] tell what a client
// made a node do.
//
// # Tracking
//
// A RESP3 connection can send CLIENT TRACKING ON BCAST, with any number of
// PREFIX options. Its node then reports keys that are written, also by scripts
// and transactions, that expire by [Cluster.FastForward], or that migrate, and
// it reports flushes.
//
// # Differences from real servers
//
//   - TTLs run down only by [Cluster.FastForward].
//   - There are no failovers, ACLs or TLS, and no node is ever marked as failed.
//     A replica from [Cluster.AddReplica] never lags.
//   - A command that miniredis lacks is an unknown command.
//   - ASKING, READONLY, READWRITE and SELECT are refused inside MULTI.
//   - CLIENT TRACKING has no mode but BCAST, and no option but PREFIX. It also
//     reports some writes that change nothing, such as ZADD of the same score.
//   - In RESP3, INFO and CLUSTER NODES give plain strings, not verbatim ones.
//     The replies of the GEO commands and XINFO have miniredis's shapes, which
//     are not compared with a real server's.
//   - One command runs at a time in the whole cluster, so it is no use for
//     benchmarks.
package clustertest
