package goredis

import (
	"bytes"
	"context"
	"errors"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
)

// relay runs a pipeline for a node that go-redis has shown no client for, such as
// a Redis 6.2 primary that is importing its first slot. Only the cluster client
// can reach such a node, by following the redirect itself, a command at a time.
func relay(cluster *redis.ClusterClient, p *lane.Pipeline) (lane.Outcome, error) {
	r := relayer{cluster: cluster, ctx: p.Context()}
	for i := range p.Len() {
		request, count := p.Request(i)
		for n, args := range splitRequest(request, count) {
			reply := []byte("_\r\n") // It stands in for a command whose call has left.
			var err error
			if p.Release(i, n+1) {
				reply, err = r.send(args)
			}
			if err != nil {
				// go-redis may have sent it to another node first, but that one redirected it.
				outcome, unsent := classify(err, true, false)
				if unsent || errors.Is(err, redis.ErrClosed) || errors.Is(err, redis.ErrClusterTopologyUnhealthy) {
					p.Unsent(i, n)
				}
				return outcome, err
			}
			if _, err := p.Write(reply); err != nil {
				return lane.Broken, err
			}
		}
	}
	return lane.Answered, nil
}

type relayer struct {
	cluster       *redis.ClusterClient
	ctx           context.Context
	inTransaction bool
}

// send returns the reply to a command as it came over the wire, or one that
// stands for it.
func (r *relayer) send(args []any) ([]byte, error) {
	const tryAgain = "-TRYAGAIN the node cannot be reached directly\r\n"
	readOnly := r.cluster.Options().ReadOnly
	switch name := args[0]; {
	case name == "asking", name == "readonly", name == "readwrite":
		return []byte("+OK\r\n"), nil
	case name == "multi":
		r.inTransaction = true
		return []byte("+OK\r\n"), nil
	case name == "exec":
		r.inTransaction = false
		return []byte("-EXECABORT\r\n"), nil
	case r.inTransaction:
		// A transaction needs one connection. Following a redirect for its key has
		// go-redis make a client for the node, which the next attempt can use.
		if err := r.cluster.Do(r.ctx, "exists", keyOf(args)).Err(); errors.Is(err, redis.ErrClosed) {
			return nil, err
		}
		return []byte(tryAgain), nil
	case name == "scan", name == "cluster", name == "info", name == "ping", name == "hello":
		return []byte(tryAgain), nil // any node would answer these, and only one is meant

	// A ReadOnly cluster client sends reads to replicas, but counts GETEX as a write.
	case name == "get" && readOnly:
		args = []any{"getex", args[1]}
	case name == "mget" && readOnly:
		return []byte(tryAgain), nil
	}

	var sink relaySink
	cmd := redis.NewRawWriteToCmd(r.ctx, &sink, args...)
	err := r.cluster.Process(r.ctx, cmd)
	_, refused := err.(redis.Error) //nolint:errorlint // a wrapped one is part of some other failure
	switch {
	case err == nil, refused && sink.reply.Len() > 0 && int64(sink.reply.Len()) == cmd.Val():
		return sink.reply.Bytes(), nil // in the second case it ran although its ASKING was refused
	case refused:
		return []byte("-" + err.Error() + "\r\n"), nil
	}
	return nil, err
}

// relaySink keeps a reply, except a redirect, which it hands to go-redis to follow.
type relaySink struct{ reply bytes.Buffer }

func (s *relaySink) Write(p []byte) (int, error) {
	if s.reply.Len() == 0 && (bytes.HasPrefix(p, []byte("-MOVED ")) || bytes.HasPrefix(p, []byte("-ASK "))) {
		return 0, errorreply.New(string(bytes.TrimSpace(p[1:])))
	}
	return s.reply.Write(p)
}
