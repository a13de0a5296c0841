package redisbatch

import (
	"bufio"
	"bytes"
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
)

// relay runs chunks for a node that go-redis has shown no client for, such as a
// Redis 6.2 primary that is importing its first slot. Only the cluster client
// can reach such a node, by following the redirect itself, a command at a time.
func (t *topology) relay(ctx context.Context, chunks []*chunk) error {
	for _, k := range chunks {
		if !k.gate.pass() {
			continue
		}
		k.bind(k)
		for c := range k.commands {
			reply, err := t.relayCommand(ctx, &k.commands[c])
			if err == nil {
				k.heard = true
				err = k.decoder.finishReply(bufio.NewReader(bytes.NewReader(reply)))
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// relayCommand returns the reply to c as it came over the wire.
func (t *topology) relayCommand(ctx context.Context, c *command) ([]byte, error) {
	k := c.chunk
	args := make([]any, 0, c.wordEnd-c.wordStart)
	for _, word := range k.words[c.wordStart:c.wordEnd] {
		args = append(args, word)
	}
	// A ReadOnly cluster client sends reads to replicas, but counts GETEX as a write.
	switch {
	case c.shape == shapeIgnored:
		return []byte("+OK\r\n"), nil
	case c.shape == shapeValue && t.readOnlyClient():
		args[0] = "getex"
	case c.shape == shapeValues && t.readOnlyClient():
		return []byte("-TRYAGAIN key by key\r\n"), nil
	}

	var sink relaySink
	cmd := redis.NewRawWriteToCmd(ctx, &sink, args...)
	err := t.cluster.Process(ctx, cmd)
	if err == nil || sink.reply.Len() > 0 && int64(sink.reply.Len()) == cmd.Val() && isRefusal(err) {
		// The second case is a command that ran although its ASKING was refused.
		k.reached = c.itemEnd
		return sink.reply.Bytes(), nil
	}
	if isRefusal(err) {
		return []byte("-" + err.Error() + "\r\n"), nil
	}
	if !isDialError(err) && !errors.Is(err, redis.ErrClosed) && !errors.Is(err, redis.ErrClusterTopologyUnhealthy) {
		k.reached = c.itemEnd
	}
	return nil, err
}

// isRefusal reports whether err is itself a server's reply.
func isRefusal(err error) bool {
	_, ok := err.(redis.Error) //nolint:errorlint // a wrapped one is part of some other failure
	return ok
}

// relaySink keeps a reply, except a redirect, which it hands to go-redis to follow.
type relaySink struct{ reply bytes.Buffer }

func (s *relaySink) Write(p []byte) (int, error) {
	if s.reply.Len() == 0 && (bytes.HasPrefix(p, []byte("-MOVED ")) || bytes.HasPrefix(p, []byte("-ASK "))) {
		return 0, serverError(string(bytes.TrimSpace(p[1:])))
	}
	return s.reply.Write(p)
}
