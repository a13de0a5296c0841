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
	shortPatience, longPatience = 5 * time.Second, 30 * time.Second

	retryPause = 50 * time.Millisecond
)

// errElsewhere says that a node has failed, and that the table does not give it the
// slots that were wanted of it.
var errElsewhere = errors.New("the slots are on another node")

var infoCommand = []string{"info", "server"}

// An asker sends a walk's commands, and waits for nodes that are down. It is safe
// for concurrent use.
type asker struct {
	table      *topology.Table
	errOneNode error
	patience   time.Duration // the least that a node is waited for

	clustered   sync.Map              // a bool by address, for the nodes that have said
	lastFailure atomic.Pointer[error] // of a node, in this round
}

// isClustered reports whether the node at addr is a cluster node.
func (a *asker) isClustered(ctx context.Context, addr string, slots topology.SlotSet) (bool, error) {
	if clustered, known := a.clustered.Load(addr); known {
		return clustered == true, nil
	}
	replies, err := a.ask(ctx, addr, slots, nil)
	if err != nil {
		return false, err
	}
	mode := infoField(replies[0], "_mode:") // Valkey has server_mode for redis_mode.
	clustered := mode == "cluster" || mode == "" && !a.table.Single()
	a.clustered.Store(addr, clustered)
	return clustered, nil
}

// look runs command, if there is one, and returns its reply and the node's view at
// the same moment. slots are those that the node is wanted for.
func (a *asker) look(ctx context.Context, addr string, slots topology.SlotSet, command []string) (*view, []resp.Value, error) {
	clustered, err := a.isClustered(ctx, addr, slots)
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
	replies, err := a.ask(ctx, addr, slots, commands)
	if err != nil {
		return nil, nil, err
	}
	v := standaloneView()
	if clustered {
		if v, err = parseView(replies[1][0].Data, addr); err != nil {
			return nil, nil, &topology.Error{Addr: addr, Err: err}
		}
	}
	if a.table.Single() && v.owned != topology.AllSlots() {
		return nil, nil, &topology.Error{Addr: addr, Err: a.errOneNode}
	}
	v.runID = infoField(replies[0], "run_id:")
	return v, replies[len(replies)-1], nil
}

// ask is exchange, tried again for as long as the node may come back.
func (a *asker) ask(ctx context.Context, addr string, slots topology.SlotSet, commands [][]string) ([][]resp.Value, error) {
	start, patience := time.Now(), max(a.patience, shortPatience)
	for {
		replies, err := a.exchange(ctx, addr, commands)
		refusal, answered := errors.AsType[redis.Error](err)
		if err == nil || ctx.Err() != nil || errors.Is(err, redis.ErrClosed) || answered && !errorreply.Transient(refusal.Error()) {
			return replies, err
		}
		a.lastFailure.Store(&err)
		layout, refreshErr := a.refresh(ctx)
		if refreshErr != nil {
			return nil, errors.Join(refreshErr, err)
		}
		if !a.ownsAny(addr, slots) {
			return nil, errElsewhere
		}
		if answered || hasReplica(layout, addr) {
			patience = max(patience, longPatience)
		}
		if time.Since(start) > patience {
			return nil, err
		}
	}
}

// exchange returns the replies to INFO and to commands, which run as one
// transaction. They share a connection, so one process answers them all.
func (a *asker) exchange(ctx context.Context, addr string, commands [][]string) ([][]resp.Value, error) {
	ctx, cancel := context.WithTimeout(ctx, longPatience) // The client may have no read timeout.
	defer cancel()
	pipeline := slices.Concat([][]string{infoCommand}, commands)
	if len(commands) > 1 {
		pipeline = slices.Concat([][]string{infoCommand, {"multi"}}, commands, [][]string{{"exec"}})
	}
	replies, err := a.table.Node(addr).Ask(ctx, pipeline...)
	if err == nil {
		err = firstError(addr, commands, replies)
	}
	if err != nil || len(commands) <= 1 {
		return replies, err
	}
	replies = append(replies[:1:1], resp.Elements(replies[len(replies)-1])...)
	if len(replies) != 1+len(commands) {
		return nil, &topology.Error{Addr: addr, Err: resp.ErrProtocol}
	}
	return replies, firstError(addr, commands, replies)
}

// firstError returns the first error reply. The first reply is INFO's: a server may
// lack that command, but must not forbid it.
func firstError(addr string, commands [][]string, replies [][]resp.Value) error {
	for i, reply := range replies {
		if reply[0].Kind != resp.Error {
			continue
		}
		if text := string(reply[0].Data); i > 0 || errorreply.Code(text) == "NOPERM" || errorreply.Transient(text) {
			return &topology.Error{Addr: addr, Err: errorreply.New(text, patternsIn(commands)...)}
		}
	}
	return nil
}

// patternsIn returns the patterns of any SCAN among commands, which may be keys.
func patternsIn(commands [][]string) (patterns []string) {
	for _, command := range commands {
		if i := slices.Index(command, "match"); i >= 0 && i+1 < len(command) {
			patterns = append(patterns, command[i+1])
		}
	}
	return patterns
}

// infoField returns what follows name on its line of a reply to INFO, or "".
func infoField(reply []resp.Value, name string) string {
	_, rest, _ := strings.Cut(string(reply[0].Data), name)
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}

// refresh pauses, and then updates the table. It fails only if the walk must end:
// without a new layout, the old table is still worth a try.
func (a *asker) refresh(ctx context.Context) (topology.Layout, error) {
	select {
	case <-time.After(retryPause):
	case <-ctx.Done():
	}
	layout, _ := a.table.Refresh(ctx)
	return layout, ctx.Err()
}

// ownerOf returns the address that the table has for slot, or "".
func (a *asker) ownerOf(slot int) string {
	if owner := a.table.Owner(uint16(slot)); owner != nil {
		return owner.Addr
	}
	return ""
}

func (a *asker) ownsAny(addr string, slots topology.SlotSet) bool {
	for slot := range slots.All() {
		if a.ownerOf(slot) == addr {
			return true
		}
	}
	return false
}

func hasReplica(layout topology.Layout, addr string) bool {
	return slices.ContainsFunc(layout.Ranges, func(r topology.Range) bool { return r.Nodes[0].Addr == addr && len(r.Nodes) > 1 })
}
