package direct

import (
	"errors"
	"fmt"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// ErrWrongServer marks a server that answers, and that trying again will not make the right one.
var ErrWrongServer = errors.New("role: wrong server")

var (
	clusterMyID  = []string{"cluster", "myid"}
	clusterSlots = []string{"cluster", "slots"}
)

// A roundTrip sends commands together and returns the reply to each. An error reply is a reply.
type roundTrip func(commands ...[]string) ([][]resp.Value, error)

// introduce ends a handshake by asking the server who it is.
//
// CLUSTER MYID is exact and short, but not every user may send it. CLUSTER SLOTS
// shows any user which cluster a server belongs to, in a reply that grows with the
// cluster. So both are sent until the first has been seen to work.
func (d *Dialer) introduce(addr string, send roundTrip) (intro topology.Introduction, err error) {
	t := d.Table
	if d.myIDWorks.Load() {
		if replies, err := send(clusterMyID); err != nil || t.Knows(resp.Text(replies[0])) {
			return intro, err
		}
	}
	commands := [][]string{topology.Hello}
	if len(d.seeds) > 0 {
		commands = append(commands, clusterSlots, clusterMyID)
	}
	replies, err := send(commands...)
	if err != nil {
		return intro, err
	}
	intro = topology.ParseHello(replies[0])
	switch {
	case t != nil && intro.Mode == "sentinel":
		return intro, fmt.Errorf("%w: it is a Sentinel, so add ?master_name= to the URL, or set MasterName", ErrWrongServer)
	case t == nil && intro.Mode != "sentinel" && intro.Mode != "":
		return intro, fmt.Errorf("%w: it is no Sentinel, so list the Sentinels, whose usual port is 26379, or drop the master's name", ErrWrongServer)
	case len(d.seeds) == 0, t.Single() && replies[1][0].Kind == resp.Error:
		return intro, nil
	}
	if replies[2][0].Kind == resp.String {
		intro.ID = resp.Text(replies[2])
	}
	view, err := d.layoutFrom(replies, addr)
	intro.View = &view
	d.myIDWorks.Store(view.Lists(intro.ID) || t.Knows(intro.ID))
	if t.Single() { // It has become a cluster node, which may have no slots yet.
		return intro, nil
	}
	return intro, err
}

// layoutFrom reads the replies to HELLO and CLUSTER SLOTS of the server at addr. To take
// a cluster node for a single server would do little harm, as redirects are then errors that say so.
func (d *Dialer) layoutFrom(replies [][]resp.Value, addr string) (topology.Layout, error) {
	if replies[1][0].Kind != resp.Error {
		return topology.ParseSlots(replies[1], addr)
	}
	refusal := resp.Text(replies[1])
	mode := topology.ParseHello(replies[0]).Mode
	switch code := errorreply.Code(refusal); {
	case code == "NOAUTH", errorreply.Transient(refusal), code == "NOPERM" && (mode == "cluster" || mode == ""):
		return topology.Layout{}, errorreply.New(refusal)
	case len(d.seeds) > 1 && !d.Table.Loaded():
		return topology.Layout{}, fmt.Errorf("%w: it is not a cluster node, so give Open its address alone", ErrWrongServer)
	}
	return topology.SingleLayout(addr), nil
}
