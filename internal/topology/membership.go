package topology

import (
	"slices"
	"strings"
	"time"
)

// vacancy is how long a redirect may still name an address that its node has left.
const vacancy = 2 * maxAge

// A membership is the nodes of the deployment that a table belongs to, as its last
// layout listed them. It is replaced, never changed.
//
// A node keeps its ID for life and no two clusters share one, whereas an address
// can be given to any server. A membership without IDs, such as that of a single
// server, takes every server for its own.
type membership struct {
	byAddr  map[string]Endpoint
	ids     map[string]bool
	shape   string
	epoch   uint64
	vacated map[string]time.Time // when an address that is not listed now last was
}

// next returns the membership that follows m when layout is applied. Members that
// layout does not list stay if keep says so.
func (m *membership) next(layout Layout, keep func(addr string) bool) *membership {
	next := &membership{
		byAddr: map[string]Endpoint{}, ids: map[string]bool{}, vacated: map[string]time.Time{},
		shape: layout.shape(), epoch: layout.Epoch,
	}
	for _, e := range layout.endpoints() {
		next.add(e)
	}
	for addr, at := range m.vacated {
		if !next.lists(addr) && time.Since(at) < vacancy {
			next.vacated[addr] = at
		}
	}
	for addr, e := range m.byAddr {
		switch {
		case next.lists(addr):
		case !next.ids[e.ID] && keep(addr):
			next.add(e)
		case e.ID != "":
			next.vacated[addr] = time.Now()
		}
	}
	return next
}

func (m *membership) add(e Endpoint) {
	m.byAddr[e.Addr] = e
	if e.ID != "" {
		m.ids[e.ID] = true
	}
}

func (m *membership) lists(addr string) bool { return m.byAddr[addr].Addr != "" }

// recognises reports whether layout is a view of this deployment, however old.
func (m *membership) recognises(layout Layout) bool {
	return len(m.ids) == 0 || slices.ContainsFunc(layout.endpoints(), func(e Endpoint) bool { return m.ids[e.ID] })
}

// knowsPrimaries reports whether layout gives slots only to members.
func (m *membership) knowsPrimaries(layout Layout) bool {
	return !slices.ContainsFunc(layout.Ranges, func(r Range) bool { return !m.ids[r.Nodes[0].ID] })
}

// admits reports whether the server at addr may be given commands. view is the
// layout that it has told, and self is its ID, or "" if it would not say.
//
// A server of this cluster at an unlisted address is admitted, since only a redirect
// leads there. At an address that is listed, or has just been vacated, it must be a
// member: a node that the cluster has forgotten may still take writes for its old slots.
func (m *membership) admits(addr, self string, view Layout) bool {
	if !view.Lists(self) {
		self = ""
		for _, e := range view.endpoints() {
			if e.Addr == addr {
				self = e.ID
			}
		}
	}
	reserved := m.byAddr[addr].ID != "" || time.Since(m.vacated[addr]) < vacancy
	return m.recognises(view) && (!reserved || self == "" || m.ids[self])
}

// shape names the primaries of l and their addresses. Layouts of one shape differ
// only in what a redirect corrects.
func (l Layout) shape() string {
	var primaries []string
	for _, r := range l.Ranges {
		primaries = append(primaries, r.Nodes[0].ID+"@"+r.Nodes[0].Addr)
	}
	slices.Sort(primaries)
	return strings.Join(slices.Compact(primaries), " ")
}
