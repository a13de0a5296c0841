package clustertest

import (
	"bufio"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/server"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// A store holds the keys of all nodes and runs commands on them. Cluster.mu
// guards it.
//
// It is one miniredis, in which node i is database i. An instance for each node
// is the obvious choice, but miniredis can copy only strings between instances,
// whereas MOVE carries every type between databases. One instance also makes
// PUBLISH reach every node, as it does in a real cluster.
type store struct {
	redis  *miniredis.Miniredis
	server *server.Server

	// scriptCaller, while set, answers each command that a script calls.
	scriptCaller func(script *server.Peer, cmd command) (reply string)
	running      *server.Peer // whose command was dispatched last by run
}

func newStore() (*store, error) {
	// Dial is the only way to start miniredis without a listener of its own.
	m := miniredis.NewMiniRedis()
	conn, err := m.Dial()
	if err != nil {
		return nil, err
	}
	s := &store{redis: m, server: m.Server()}
	s.server.SetPreHook(s.intercept)
	return s, conn.Close()
}

func (s *store) close() { s.redis.Close() }

// newPeer returns the state of a new connection to a node. Its replies go to w
// when it is flushed.
func (s *store) newPeer(node int, w io.Writer) *server.Peer {
	buffer := bufio.NewWriter(w)
	peer := server.NewPeer(buffer)
	s.run(peer, "SELECT", strconv.Itoa(node))
	buffer.Reset(w)
	return peer
}

func (s *store) run(peer *server.Peer, args ...string) {
	outer := s.running
	s.running = peer
	s.server.Dispatch(peer, args)
	s.running = outer
}

// capture runs a command in peer's database, transaction and subscriptions, and
// returns the reply instead of sending it.
func (s *store) capture(peer *server.Peer, args ...string) string {
	var reply strings.Builder
	standIn := server.NewPeer(bufio.NewWriterSize(&reply, 64))
	standIn.Ctx, standIn.Resp3 = peer.Ctx, peer.Resp3
	s.run(standIn, args...)
	standIn.Flush()
	return reply.String()
}

// intercept is miniredis's hook. A script's commands arrive on a peer of their
// own, with miniredis locked, so it must not call the instance's methods.
func (s *store) intercept(peer *server.Peer, name string, args ...string) (answered bool) {
	if s.scriptCaller == nil || peer == s.running {
		return false
	}
	peer.WriteRaw(s.scriptCaller(peer, append(command{name}, args...)))
	return true
}

func (s *store) onlyReads(name string) bool { return s.server.IsReadOnlyCommand(name) }

func (s *store) keys(node int) []string { return s.redis.DB(node).Keys() }

func (s *store) knows(name string) bool { return s.server.IsRegisteredCommand(name) }

func (s *store) holds(node int, key string) bool { return s.redis.DB(node).Exists(key) }

func (s *store) keysInSlot(node, slot int) []string {
	return slices.DeleteFunc(s.keys(node), func(key string) bool { return keyslot.Of(key) != slot })
}

// move moves those of keys that from holds, replacing any copy on to, and
// returns them.
func (s *store) move(keys []string, from, to int) (moved []string) {
	peer := s.newPeer(from, io.Discard)
	for _, key := range keys {
		if s.holds(from, key) {
			s.redis.DB(to).Del(key)
			s.run(peer, "MOVE", key, strconv.Itoa(to))
			moved = append(moved, key)
		}
	}
	return moved
}

func (s *store) fastForward(d time.Duration) { s.redis.FastForward(d) }

// latestID returns the ID of a stream's last entry, or the ID before all others.
func (s *store) latestID(node int, key string) string {
	entries, err := s.redis.DB(node).Stream(key)
	if err != nil || len(entries) == 0 {
		return "0-0"
	}
	return entries[len(entries)-1].ID
}
