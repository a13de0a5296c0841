package clustertest

import "time"

// blockingTimeout reports whether c may wait for data, and for how long. Zero
// is for ever. miniredis refuses a malformed timeout without waiting.
func (c command) blockingTimeout() (timeout time.Duration, blocks bool) {
	var arg []string
	unit := "s"
	switch c.name() {
	case "BLMOVE", "BLPOP", "BRPOP", "BRPOPLPUSH", "BZPOPMAX", "BZPOPMIN":
		arg = c[len(c)-1:]
	case "BLMPOP", "BZMPOP":
		arg = c[1:]
	case "XREAD", "XREADGROUP":
		options := c.streamOptions()
		arg, unit = after(options[:len(options)-len(after(options, "STREAMS"))], "BLOCK"), "ms"
	}
	if len(arg) == 0 {
		return 0, false
	}
	timeout, _ = time.ParseDuration(arg[0] + unit)
	return timeout, true
}

// executeBlocking tries cmd after every change to the cluster until it has an
// answer. Left to miniredis, it would wait with Cluster.mu held, and would not
// notice its slot moving away.
func (s *session) executeBlocking(cmd command, timeout time.Duration) {
	s.node.commands[cmd.name()]++
	deadline := time.Now().Add(timeout)
	if timeout > 0 {
		defer time.AfterFunc(timeout, s.cluster.wake).Stop()
	}
	s.pinLatestIDs(cmd)
	for {
		reply := s.try(cmd)
		if !isNull(reply) || timeout > 0 && !time.Now().Before(deadline) {
			s.peer.WriteRaw(reply)
			return
		}
		if !s.in.hasEnded() {
			s.out.release()
			s.cluster.changed.Wait()
		}
		if !s.awaitThaw() || s.in.hasEnded() {
			s.peer.Close()
			return
		}
		if refusal := s.route(cmd.keys(), cmd); refusal != "" {
			s.refuse(refusal)
			return
		}
	}
}

// try returns the reply to cmd as if its timeout had passed, which is how a
// blocking command behaves inside a transaction.
func (s *session) try(cmd command) string {
	peer, reply := s.queueAside(cmd)
	if reply != replyQueued {
		return reply
	}
	reply = elements(s.cluster.store.capture(peer, "EXEC"))[0]
	s.noteChanges(cmd, reply)
	return s.reshape(cmd, reply)
}

// pinLatestIDs replaces each "$" of an XREAD by the ID that it stands for now.
// Otherwise every try would skip what has arrived since the last.
func (s *session) pinLatestIDs(cmd command) {
	if cmd.name() != "XREAD" {
		return
	}
	keys := cmd.keys()
	ids := cmd[len(cmd)-len(keys):]
	for i, key := range keys {
		if ids[i] == "$" {
			ids[i] = s.cluster.store.latestID(s.node.db(), key)
		}
	}
}
