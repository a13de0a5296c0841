package behaviour

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
)

// A roleServer is a single server with a role. It answers any GET with its name, and
// acknowledges any write while it is a primary.
type roleServer struct {
	name, addr string

	mu            sync.Mutex
	replica       bool
	reads, writes int
}

func startRoleServer(t *testing.T, name string, replica bool) *roleServer {
	s := &roleServer{name: name, replica: replica}
	s.addr = listen(t, func(conn net.Conn) {
		id := fmt.Sprintf("%p", conn)
		answerEach(conn, func(args []string) string { return s.answer(id, args) })
	})
	return s
}

func answerEach(conn net.Conn, answer func(args []string) string) {
	for r := bufio.NewReader(conn); ; {
		args, err := readCommand(r)
		if err != nil {
			return
		}
		if _, err := io.WriteString(conn, answer(args)); err != nil {
			return
		}
	}
}

func (s *roleServer) answer(connID string, args []string) string {
	if args[0] == "mget" { // so that a call meanwhile needs another connection
		time.Sleep(20 * time.Millisecond)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if args[0] == "hello" {
		return proto.Strings("id", connID, "mode", "standalone", "role", map[bool]string{false: "master", true: "replica"}[s.replica])
	}
	if reply, ok := routineReplies[args[0]]; ok {
		return reply
	}
	switch {
	case args[0] == "get":
		s.reads++
		return proto.String(s.name)
	case args[0] == "mget":
		s.reads++
		return proto.Strings(slices.Repeat([]string{s.name}, len(args)-1)...)
	case args[0] == "info", args[0] == "readwrite":
		return "+OK\r\n"
	case s.replica:
		return "-READONLY You can't write against a read only replica.\r\n"
	}
	s.writes++
	return "+OK\r\n"
}

func (s *roleServer) setReplica(replica bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replica = replica
}

// takeCounts returns the reads and writes that s has served since it was last called.
func (s *roleServer) takeCounts() (reads, writes int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	reads, writes = s.reads, s.writes
	s.reads, s.writes = 0, 0
	return reads, writes
}

// A sentinelView is what a Sentinel believes.
type sentinelView struct {
	primary  string
	replicas []string
	epoch    int
	chosen   string // the replica that it is about to promote
	peers    []string
}

// A scriptedSentinel tells the view that a test gives it.
type scriptedSentinel struct {
	addr string

	mu          sync.Mutex
	view        sentinelView
	subscribers []net.Conn
	queries     int
	onlyNames   bool // its user may ask only for the primary's address
}

func startScriptedSentinel(t *testing.T, view sentinelView) *scriptedSentinel {
	s := &scriptedSentinel{view: view}
	s.addr = listen(t, func(conn net.Conn) {
		var told sentinelView
		answerEach(conn, func(args []string) string { return s.answer(conn, &told, args) })
	})
	return s
}

// answer keeps in v the view with which the connection's latest query began. A Sentinel
// runs a whole pipeline before it does anything else, so its replies never mix two views.
func (s *scriptedSentinel) answer(conn net.Conn, v *sentinelView, args []string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	command := strings.Join(args[:min(len(args), 2)], " ")
	if command == "sentinel master" {
		*v = s.view
	}
	listed := func(addrs []string) string {
		var entries []string
		leaderHost, leaderPort, _ := net.SplitHostPort(v.primary)
		for _, addr := range addrs {
			host, port, _ := net.SplitHostPort(addr)
			flags := map[bool]string{false: "slave", true: "slave,promoted"}[addr == v.chosen]
			entries = append(entries, proto.Strings("ip", host, "port", port, "flags", flags,
				"master-link-status", "ok", "master-host", leaderHost, "master-port", leaderPort))
		}
		return proto.Array(entries...)
	}
	switch {
	case args[0] == "hello":
		return proto.Strings("mode", "sentinel")
	case args[0] == "subscribe":
		s.subscribers = append(s.subscribers, conn)
		return proto.Strings("subscribe", args[1], "1")
	case command == "sentinel get-master-addr-by-name":
		s.queries++
		host, port, _ := net.SplitHostPort(v.primary)
		return proto.Strings(host, port)
	case s.onlyNames:
		return "-NOPERM this user has no permissions to run that command\r\n"
	case command == "sentinel master":
		flags := map[bool]string{false: "master", true: "master,failover_in_progress"}[v.chosen != ""]
		return proto.Strings("config-epoch", strconv.Itoa(v.epoch), "flags", flags)
	case command == "sentinel replicas":
		return listed(v.replicas)
	case command == "sentinel sentinels":
		return listed(v.peers)
	}
	return "-ERR unknown command\r\n"
}

// believes changes the view of s, but not its peers, and sends a notice.
func (s *scriptedSentinel) believes(view sentinelView) {
	s.mu.Lock()
	defer s.mu.Unlock()
	view.peers = s.view.peers
	s.view = view
	s.subscribers = slices.DeleteFunc(s.subscribers, func(conn net.Conn) bool {
		_, err := io.WriteString(conn, proto.Strings("message", "+switch-master", ""))
		return err != nil
	})
}

// A sentinelScene is a primary, its replica and their Sentinels, in virtual time.
type sentinelScene struct {
	*switchboard
	t         *testing.T
	old, next *roleServer
	sentinels []*scriptedSentinel
}

func startSentinelScene(t *testing.T, sentinels int) *sentinelScene {
	s := &sentinelScene{switchboard: newSwitchboard(), t: t, old: startRoleServer(t, "old", false), next: startRoleServer(t, "next", true)}
	for range sentinels {
		s.sentinels = append(s.sentinels, startScriptedSentinel(t, viewOf(s.old, s.next, 1)))
	}
	for i, sentinel := range s.sentinels {
		sentinel.view.peers = slices.Delete(s.addrs(), i, i+1)
	}
	return s
}

func viewOf(primary, replica *roleServer, epoch int) sentinelView {
	return sentinelView{primary: primary.addr, replicas: []string{replica.addr}, epoch: epoch}
}

func (s *sentinelScene) addrs() (addrs []string) {
	for _, sentinel := range s.sentinels {
		addrs = append(addrs, sentinel.addr)
	}
	return addrs
}

// open returns a Client with these seeds, or with all the scene's Sentinels.
func (s *sentinelScene) open(seeds ...string) *fixture { return s.openWith(nil, seeds...) }

func (s *sentinelScene) openWith(opts *redisbatch.Options, seeds ...string) *fixture {
	if seeds == nil {
		seeds = s.addrs()
	}
	return openUniversal(s.t, &redis.UniversalOptions{MasterName: "main", Addrs: seeds, Dialer: s.Dial}, opts)
}

// failOver promotes the replica, and tells these Sentinels. The old primary is not told.
func (s *sentinelScene) failOver(informed ...int) {
	s.next.setReplica(false)
	for _, i := range informed {
		s.sentinels[i].believes(viewOf(s.next, s.old, 2))
	}
}

func whoAnswers(f *fixture) string { return string(f.do(redisbatch.Get("key"))[0].Value) }

func tryPut(f *fixture) redisbatch.Result {
	results, _ := f.Do(within(f.t, deadline), []redisbatch.Op{redisbatch.Put("key", nil, 0)})
	return results[0]
}
