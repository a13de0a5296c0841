package direct

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// ErrNotACluster says that several addresses lead to servers with nothing in common.
var ErrNotACluster = errors.New("the server is not a cluster node: give Open its address alone")

var clusterMyID, clusterSlots = []string{"cluster", "myid"}, []string{"cluster", "slots"}

// A roundTrip sends commands together and returns the reply to each. An error reply is a reply.
type roundTrip func(commands ...[]string) ([][]resp.Value, error)

// A greeter ends each handshake by asking the server who it is. go-redis needs some
// command to set off a handshake, so that takes no round trip of its own.
//
// CLUSTER MYID is exact and short, but not every user may send it. CLUSTER SLOTS
// shows any user which cluster a server belongs to, in a reply that grows with the
// cluster. So both are sent until the first has been seen to work.
type greeter struct {
	table     atomic.Pointer[topology.Table] // nil unless the layout comes from the servers
	manySeeds bool
	myIDWorks atomic.Bool
}

// An introduction is what a server has said of itself, for the table to judge.
type introduction struct {
	id   string // "" if it would not say
	view topology.Layout
}

// greet returns nil, and no error, for a server that need not be judged.
func (g *greeter) greet(addr string, send roundTrip) (*introduction, error) {
	t := g.table.Load()
	if t == nil {
		_, err := send([]string{"ping"})
		return nil, err
	}
	if g.myIDWorks.Load() {
		if replies, err := send(clusterMyID); err != nil || t.Knows(string(replies[0][0].Data)) {
			return nil, err
		}
	}
	replies, err := send(clusterMyID, clusterSlots)
	if err != nil {
		return nil, err
	}
	var intro introduction
	if id := replies[0][0]; id.Kind == resp.String {
		intro.id = string(id.Data)
	}
	switch slots := replies[1]; {
	case t.Single() && slots[0].Kind == resp.Error:
		return nil, nil
	case t.Single(): // it has become a cluster node, which may have no slots yet
		return &intro, nil
	}
	if intro.view, err = g.layoutFrom(replies[1], addr, send); err != nil {
		return nil, err
	}
	g.myIDWorks.Store(intro.view.Lists(intro.id) || t.Knows(intro.id))
	return &intro, nil
}

// layoutFrom reads the reply to CLUSTER SLOTS of the server at addr.
func (g *greeter) layoutFrom(reply []resp.Value, addr string, send roundTrip) (topology.Layout, error) {
	if reply[0].Kind != resp.Error {
		return topology.ParseSlots(reply, addr)
	}
	refusal := string(reply[0].Data)
	switch {
	case !isStandalone(refusal, send):
		return topology.Layout{}, errorreply.New(refusal)
	case g.manySeeds && !g.table.Load().Loaded():
		return topology.Layout{}, ErrNotACluster
	}
	return topology.SingleLayout(addr), nil
}

// isStandalone reports whether a server that has refused CLUSTER SLOTS is no cluster
// node. A wrong yes would do little harm, as redirects are then errors that say so.
func isStandalone(refusal string, send roundTrip) bool {
	if code := errorreply.Code(refusal); code != "NOPERM" {
		return code != "NOAUTH" && !errorreply.Transient(refusal)
	}
	replies, err := send([]string{"hello"}) // every user may send it
	if err != nil {
		return false
	}
	fields := replies[0]
	i := slices.IndexFunc(fields, func(v resp.Value) bool { return string(v.Data) == "mode" })
	return i >= 0 && i+1 < len(fields) && string(fields[i+1].Data) != "cluster"
}
