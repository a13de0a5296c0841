package topology

import (
	"errors"
	"slices"
	"strings"
	"time"
)

// A roster is the nodes of the cluster that a table belongs to, as its last layout
// listed them. It is replaced, never changed.
//
// A node keeps its ID for life and no two clusters share one, whereas an address
// can be given to any server. A roster without IDs, such as that of a single
// server, takes every server for its own.
type roster struct {
	byAddr map[string]Endpoint
	ids    map[string]bool
	shape  string

	vacated map[string]time.Time // when an earlier roster last listed an address that this one lacks
}

// vacancy is how long a redirect may still name an address that its node has left.
const vacancy = 2 * maxAge

func newRoster(layout Layout) *roster {
	r := &roster{byAddr: map[string]Endpoint{}, ids: map[string]bool{}, shape: layout.shape(), vacated: map[string]time.Time{}}
	for e := range layout.endpoints() {
		r.add(e)
	}
	return r
}

func (r *roster) add(e Endpoint) {
	r.byAddr[e.Addr] = e
	if e.ID != "" {
		r.ids[e.ID] = true
	}
}

// succeed notes the addresses that have been vacated since old, or shortly before.
func (r *roster) succeed(old *roster) {
	for addr, at := range old.vacated {
		if !r.lists(addr) && time.Since(at) < vacancy {
			r.vacated[addr] = at
		}
	}
	for addr, e := range old.byAddr {
		if !r.lists(addr) && e.ID != "" {
			r.vacated[addr] = time.Now()
		}
	}
}

func (r *roster) lists(addr string) bool {
	_, listed := r.byAddr[addr]
	return listed
}

// recognises reports whether layout is a view of this cluster, however old.
func (r *roster) recognises(layout Layout) bool {
	for e := range layout.endpoints() {
		if r.ids[e.ID] {
			return true
		}
	}
	return len(r.ids) == 0
}

// knowsPrimaries reports whether layout gives slots only to nodes on the roster.
func (r *roster) knowsPrimaries(layout Layout) bool {
	return !slices.ContainsFunc(layout.Ranges, func(s Range) bool { return !r.ids[s.Nodes[0].ID] })
}

// admits reports whether the server at addr may be given commands. view is the
// layout that it has told, and self is its ID, or "" if it would not say.
//
// A server of this cluster at an address that the roster lacks is admitted: only
// a redirect leads there. At an address that is listed, or has just been vacated, it must
// be a listed node: one that the cluster has forgotten may still take writes for its old slots.
func (r *roster) admits(addr, self string, view Layout) bool {
	var atAddr string
	for e := range view.endpoints() {
		if self != "" && e.ID == self {
			atAddr = self
			break
		}
		if e.Addr == addr {
			atAddr = e.ID
		}
	}
	reserved := r.byAddr[addr].ID != "" || time.Since(r.vacated[addr]) < vacancy
	return r.recognises(view) && (!reserved || atAddr == "" || r.ids[atAddr])
}

// A strangerError refuses a connection. The view that its server gave still counts
// in a poll, which is how a rebuilt cluster is found.
type strangerError struct{ view Layout }

func (*strangerError) Error() string {
	return "the address leads to a server that is not a known node of this Client's cluster"
}

// Knows reports whether id is that of a node in the table's layout.
func (t *Table) Knows(id string) bool { return t.roster.Load().ids[id] }

// Hostname returns the name that the node at addr announces, or "".
func (t *Table) Hostname(addr string) string { return t.roster.Load().byAddr[addr].Hostname }

// Admit judges a new connection to addr by the layout that its server has told, and
// by the server's ID if that is not "". The connection must not be used after an
// error.
//
// Until the table is loaded there is nothing to judge by. Admit then offers view to
// the first load, which saves that a request, and waits for the load's end.
func (t *Table) Admit(addr, self string, view Layout) error {
	if load := t.refresher.firstLoad(); load != nil {
		select {
		case t.Node(addr).greeted <- view:
		case <-load.done:
		}
		if <-load.done; load.err != nil {
			return load.err
		}
	}
	if !t.roster.Load().admits(addr, self, view) {
		return &strangerError{view}
	}
	if !view.Single && t.single.Load() { // the server has become a cluster node
		t.setSingle(false)
		t.RefreshSoon()
	}
	return nil
}

// refusedView returns the layout of a server that Admit has refused with err.
func refusedView(err error) (view Layout, refused bool) {
	if stranger, ok := errors.AsType[*strangerError](err); ok {
		return stranger.view, true
	}
	return Layout{}, false
}

// shape names the primaries of l and their addresses. Layouts of one shape differ
// only in what a redirect corrects.
func (l Layout) shape() string {
	primaries := make([]string, len(l.Ranges))
	for i, r := range l.Ranges {
		primaries[i] = r.Nodes[0].ID + "@" + r.Nodes[0].Addr
	}
	slices.Sort(primaries)
	return strings.Join(slices.Compact(primaries), " ")
}
