package sentinel

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/direct"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A watcher listens to one Sentinel. While that one is down, it listens to one of
// the others that it has been told of.
type watcher struct {
	*Source
	seed  string
	peers []string // that are no seeds
}

func (w *watcher) run() {
	for ctx := w.Context(); ctx.Err() == nil; {
		err := callback.Isolate(func() error { return w.follow(ctx, w.seed) })
		failure := answer{Answer: topology.Answer{Addr: w.seed, Err: &topology.Error{Addr: w.seed, Err: fmt.Errorf("asking Sentinel: %w", err)}}}
		w.record(w.seed, failure)
		if len(w.peers) > 0 {
			standIn, cancel := context.WithTimeout(ctx, standInTime)
			_ = callback.Isolate(func() error { return w.follow(standIn, w.peers[rand.IntN(len(w.peers))]) })
			cancel()
			w.record(w.seed, failure)
		}
		select {
		case <-time.After(interval):
		case <-ctx.Done():
		}
	}
}

// follow asks the Sentinel at addr after each of its notices, until it fails. It sets no
// deadlines, which a user's Dialer need not support.
func (w *watcher) follow(parent context.Context, addr string) error {
	ctx, end := context.WithCancelCause(parent)
	defer end(nil)
	session, err := w.sentinels.DialRESP3(ctx, addr)
	if err != nil {
		return err
	}
	notices := make(chan struct{}, 1)
	go callback.Run(func() error { return w.listen(ctx, addr, notices) }, end)
	for {
		timeout := time.AfterFunc(replyTimeout, func() { end(os.ErrDeadlineExceeded) })
		replies, err := ask(session.Socket, w.name)
		timeout.Stop()
		if err != nil {
			end(err)
			return context.Cause(ctx)
		}
		a, err := w.read(replies, addr)
		if err != nil {
			return err
		}
		w.record(w.seed, a)
		select {
		case <-notices:
		case <-time.After(interval):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// listen signals each time that the Sentinel announces a step of a failover. The reply to
// SUBSCRIBE counts as a notice, so none is missed before it.
func (w *watcher) listen(ctx context.Context, addr string, notices chan<- struct{}) error {
	session, err := w.sentinels.DialRESP3(ctx, addr)
	if err != nil {
		return err
	}
	_, err = session.Socket.Write(resp.AppendCommand(nil, "subscribe", "+selected-slave", "+promoted-slave", "+switch-master"))
	for buffer := make([]byte, 1<<10); err == nil; {
		_, err = session.Socket.Read(buffer)
		select {
		case notices <- struct{}{}:
		default:
		}
	}
	return err
}

// ask returns the replies that read needs. The epoch comes first, so that the address is at least as new.
func ask(socket net.Conn, name string) ([][]resp.Value, error) {
	subcommands := []string{"master", "get-master-addr-by-name", "replicas", "sentinels"}
	var request []byte
	for _, subcommand := range subcommands {
		request = resp.AppendCommand(request, "sentinel", subcommand, name)
	}
	_, err := socket.Write(request)
	var decoder resp.Decoder
	reader := bufio.NewReader(socket)
	replies := make([][]resp.Value, len(subcommands))
	for i := 0; i < len(replies) && err == nil; i++ {
		replies[i], err = decoder.Read(reader)
	}
	return replies, err
}

// read turns the replies of the Sentinel at from into its answer, and notes its peers. A
// user who may ask only for the primary's address does without the rest.
func (w *watcher) read(replies [][]resp.Value, from string) (a answer, err error) {
	state := resp.Fields(replies[0])
	named := replies[1]
	if named[0].Kind == resp.Error {
		return a, errorreply.New(resp.Text(named))
	} else if len(named) != 3 {
		return a, fmt.Errorf("%w: no master is named %s", direct.ErrWrongServer, w.name)
	}
	addrOf := func(host, port string) string { return topology.Resolve(host+":"+port, from) }
	primary := topology.Endpoint{Addr: addrOf(string(named[1].Data), string(named[2].Data))}
	if replies[2][0].Kind == resp.List { // Without the replicas, nobody can be told from a stranger.
		primary.ID = primary.Addr
	}
	a.Addr = from
	a.Layout = topology.SingleLayout("")
	a.Layout.Epoch, _ = strconv.ParseUint(state["config-epoch"], 10, 64)
	a.Layout.Voters = 1 + int(replies[3][0].Len)

	follows := map[string]string{} // by replica, while it is connected to its primary
	for _, reply := range resp.Elements(replies[2]) {
		replica := resp.Fields(reply)
		addr := addrOf(replica["ip"], replica["port"])
		if strings.Contains(replica["flags"], "promoted") && addr != primary.Addr {
			a.chosen = addr
		}
		if working(replica) {
			a.Layout.Standbys = append(a.Layout.Standbys, topology.Endpoint{Addr: addr, ID: addr})
		}
		if replica["master-link-status"] == "ok" && !strings.Contains(replica["flags"], "disconnected") {
			follows[addr] = addrOf(replica["master-host"], replica["master-port"])
		}
	}
	// For some seconds after a failover, replicas still follow the old primary, which is by then listed
	// among them. Otherwise a replica may well know its primary by another name than Sentinel does.
	nodes := []topology.Endpoint{primary}
	for _, replica := range a.Layout.Standbys {
		leader := follows[replica.Addr]
		settled := leader != "" && !a.Layout.Lists(leader) && !strings.Contains(state["flags"], "failover_in_progress")
		if w.replicas && (leader == primary.Addr || settled) {
			nodes = append(nodes, replica)
		}
	}
	a.Layout.Ranges[0].Nodes = nodes

	w.peers = nil
	for _, reply := range resp.Elements(replies[3]) {
		peer := resp.Fields(reply)
		a.others = append(a.others, peer["ip"]+":"+peer["port"])
		if addr := addrOf(peer["ip"], peer["port"]); working(peer) && !slices.Contains(w.seeds, addr) {
			w.peers = append(w.peers, addr)
		}
	}
	slices.Sort(a.others)
	return a, nil
}

// working reports whether a server that Sentinel lists is up. One that is only disconnected
// may be: a promotion closes the replica's connections to the other Sentinels.
func working(server map[string]string) bool {
	return !strings.Contains(server["flags"], "down")
}
