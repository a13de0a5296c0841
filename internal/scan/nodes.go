package scan

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	// A node that cannot be reached is waited for this long. The longer time covers
	// a failover with the servers' default node timeout, and applies where one can
	// happen, or where the node answers that it is not ready.
	shortWait = 5 * time.Second
	longWait  = 30 * time.Second

	retryDelay = 50 * time.Millisecond
)

// errElsewhere says that a node has failed, and that the table does not give it the
// slots that were wanted of it.
var errElsewhere = errors.New("the slots are on another node")

// nodes sends a walk's commands, and waits for nodes that are down. It is safe
// for concurrent use.
type nodes struct {
	*Config

	clustered   sync.Map              // a bool by address, for the nodes that have said
	lastFailure atomic.Pointer[error] // of a node, in this round
}

// isClustered reports whether the node at addr is a cluster node.
func (n *nodes) isClustered(ctx context.Context, addr string, slots topology.SlotSet) (bool, error) {
	if clustered, known := n.clustered.Load(addr); known {
		return clustered == true, nil
	}
	replies, err := n.ask(ctx, addr, slots, nil)
	if err != nil {
		return false, err
	}
	mode := infoField(replies[0], "_mode:") // Valkey has server_mode for redis_mode.
	clustered := mode == "cluster" || (mode == "" && !n.Table.Single())
	n.clustered.Store(addr, clustered)
	return clustered, nil
}

// runWithView runs command, if there is one, and returns its reply and the node's view at
// the same moment. slots are those that the node is wanted for.
func (n *nodes) runWithView(ctx context.Context, addr string, slots topology.SlotSet, command []string) (*view, []resp.Value, error) {
	clustered, err := n.isClustered(ctx, addr, slots)
	if err != nil {
		return nil, nil, err
	}
	var commands [][]string
	if clustered {
		commands = append(commands, []string{"cluster", "nodes"})
	}
	if command != nil {
		commands = append(commands, command)
	}
	replies, err := n.ask(ctx, addr, slots, commands)
	if err != nil {
		return nil, nil, err
	}
	v := standaloneView()
	if clustered {
		if v, err = parseView(replies[1][0].Data, addr); err != nil {
			return nil, nil, &topology.Error{Addr: addr, Err: err}
		}
	}
	if n.Table.Single() && v.owned != topology.AllSlots() {
		return nil, nil, &topology.Error{Addr: addr, Err: n.ErrOneNode}
	}
	v.runID = infoField(replies[0], "run_id:")
	return v, replies[len(replies)-1], nil
}

// ask is exchange, tried again for as long as the node may come back.
func (n *nodes) ask(ctx context.Context, addr string, slots topology.SlotSet, commands [][]string) ([][]resp.Value, error) {
	start := time.Now()
	maxWait := max(n.Patience, shortWait)
	for {
		replies, err := n.exchange(ctx, addr, commands)
		refusal, answered := errors.AsType[redis.Error](err)
		if err == nil || ctx.Err() != nil || errors.Is(err, redis.ErrClosed) || (answered && !errorreply.Transient(refusal.Error())) {
			return replies, err
		}
		n.lastFailure.Store(&err)
		layout, refreshErr := n.refresh(ctx)
		if refreshErr != nil {
			return nil, errors.Join(refreshErr, err)
		}
		if !n.ownsAny(addr, slots) {
			return nil, errElsewhere
		}
		if answered || hasReplica(layout, addr) {
			maxWait = max(maxWait, longWait)
		}
		if time.Since(start) > maxWait {
			return nil, err
		}
	}
}

// exchange returns the replies to INFO and to commands, which run as one
// transaction. They share a connection, so one process answers them all.
func (n *nodes) exchange(ctx context.Context, addr string, commands [][]string) ([][]resp.Value, error) {
	ctx, cancel := context.WithTimeout(ctx, longWait) // The client may have no read timeout.
	defer cancel()
	inTransaction := len(commands) > 1
	pipeline := commands
	if inTransaction {
		pipeline = slices.Concat([][]string{{"multi"}}, commands, [][]string{{"exec"}})
	}
	replies, err := n.Table.Node(addr).Ask(ctx, append([][]string{{"info", "server"}}, pipeline...)...)
	if err != nil {
		return nil, err
	}
	if err := firstError(addr, replies); err != nil || !inTransaction {
		return replies, err
	}
	replies = append(replies[:1:1], resp.Elements(replies[len(replies)-1])...)
	if len(replies) != 1+len(commands) {
		return nil, &topology.Error{Addr: addr, Err: resp.ErrProtocol}
	}
	return replies, firstError(addr, replies)
}

// firstError returns the first error reply. The first reply is INFO's: a server may
// lack that command, but must not forbid it.
func firstError(addr string, replies [][]resp.Value) error {
	for i, reply := range replies {
		if reply[0].Kind != resp.Error {
			continue
		}
		if text := resp.Text(reply); i > 0 || errorreply.Code(text) == "NOPERM" || errorreply.Transient(text) {
			return &topology.Error{Addr: addr, Err: errorreply.New(text)}
		}
	}
	return nil
}

// infoField returns what follows name on its line of a reply to INFO, or "".
func infoField(reply []resp.Value, name string) string {
	_, rest, _ := strings.Cut(resp.Text(reply), name)
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}

// refresh waits a little, and then updates the table. It fails only if the walk must end:
// without a new layout, the old table is still worth a try.
func (n *nodes) refresh(ctx context.Context) (topology.Layout, error) {
	select {
	case <-time.After(retryDelay):
	case <-ctx.Done():
	}
	layout, _ := n.Table.Refresh(ctx)
	return layout, ctx.Err()
}

// ownerOf returns the address that the table has for slot, or "".
func (n *nodes) ownerOf(slot int) string {
	if owner := n.Table.Owner(uint16(slot)); owner != nil {
		return owner.Addr
	}
	return ""
}

func (n *nodes) ownsAny(addr string, slots topology.SlotSet) bool {
	for slot := range slots.All {
		if n.ownerOf(slot) == addr {
			return true
		}
	}
	return false
}

func hasReplica(layout topology.Layout, addr string) bool {
	return slices.ContainsFunc(layout.Ranges, func(r topology.Range) bool { return r.Nodes[0].Addr == addr && len(r.Nodes) > 1 })
}
