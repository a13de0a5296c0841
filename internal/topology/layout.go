package topology

import (
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// NumSlots is the number of hash slots in a cluster.
const NumSlots = 16384

// A Layout says which nodes serve which slots.
type Layout struct {
	Ranges []Range
	Single bool // the one node is not part of a cluster

	// Only Sentinel tells these.
	Standbys []Endpoint // the replicas that could take over, whether or not they serve reads
	Epoch    uint64     // a failover raises it
	Voters   int        // how many Sentinels watch the deployment
}

// A Range is the slots from Start to End, both included.
type Range struct {
	Start, End int
	Nodes      []Endpoint // the primary, then its replicas
}

// An Endpoint is a node as a layout lists it.
type Endpoint struct {
	Addr           string
	ID             string // a cluster node's own, or the address under Sentinel; "" if it is not known
	Hostname, Zone string // "" unless the server announces them
}

// endpoints returns a node once for each range that it serves, and the standbys.
func (l Layout) endpoints() []Endpoint {
	all := slices.Clone(l.Standbys)
	for _, r := range l.Ranges {
		all = append(all, r.Nodes...)
	}
	return all
}

// Lists reports whether l has a node with this ID.
func (l Layout) Lists(id string) bool {
	return id != "" && slices.ContainsFunc(l.endpoints(), func(e Endpoint) bool { return e.ID == id })
}

// Served counts the slots that have a primary.
func (l Layout) Served() (slots int) {
	for _, r := range l.Ranges {
		slots += r.End - r.Start + 1
	}
	return slots
}

// ErrNoLayout says that no node gave a usable layout.
var ErrNoLayout = errors.New("the layout of the slots is not known")

// SingleLayout returns the layout of a server that is not a cluster node.
func SingleLayout(addr string) Layout {
	return Layout{Ranges: []Range{{End: NumSlots - 1, Nodes: []Endpoint{{Addr: addr}}}}, Single: true}
}

// FromSlots converts what the node at from has said to CLUSTER SLOTS. from is ""
// if no node said it. A host of "?" cannot be dialled, so such a replica is left out,
// and so is the range of such a primary.
func FromSlots(slots []redis.ClusterSlot, from string) (Layout, error) {
	var layout Layout
	for _, s := range slots {
		if s.Start < 0 || s.Start > s.End || s.End >= NumSlots || len(s.Nodes) == 0 {
			return Layout{}, ErrNoLayout
		}
		r := Range{Start: s.Start, End: s.End}
		for _, node := range s.Nodes {
			if !strings.HasPrefix(node.Addr, "?:") {
				metadata := node.NetworkingMetadata
				r.Nodes = append(r.Nodes, Endpoint{Resolve(node.Addr, from), node.ID, metadata["hostname"], metadata["availability-zone"]})
			}
		}
		if !strings.HasPrefix(s.Nodes[0].Addr, "?:") {
			layout.Ranges = append(layout.Ranges, r)
		}
	}
	if len(layout.Ranges) == 0 {
		return Layout{}, ErrNoLayout
	}
	return layout, nil
}

// ParseSlots is [FromSlots] for the reply itself.
func ParseSlots(reply []resp.Value, from string) (Layout, error) {
	var slots []redis.ClusterSlot
	for _, stretch := range resp.Elements(reply) {
		fields := resp.Elements(stretch)
		if len(fields) < 3 {
			return Layout{}, ErrNoLayout
		}
		start, startErr := strconv.Atoi(resp.Text(fields[0]))
		end, endErr := strconv.Atoi(resp.Text(fields[1]))
		if startErr != nil || endErr != nil {
			return Layout{}, ErrNoLayout
		}
		slot := redis.ClusterSlot{Start: start, End: end}
		for _, listed := range fields[2:] {
			node := resp.Elements(listed) // host, port, id, metadata
			if len(node) < 2 {
				return Layout{}, ErrNoLayout
			}
			parsed := redis.ClusterNode{Addr: resp.Text(node[0]) + ":" + resp.Text(node[1])}
			if len(node) > 2 {
				parsed.ID = resp.Text(node[2])
			}
			if len(node) > 3 {
				parsed.NetworkingMetadata = resp.Fields(node[3])
			}
			slot.Nodes = append(slot.Nodes, parsed)
		}
		slots = append(slots, slot)
	}
	return FromSlots(slots, from)
}

// Resolve returns the address to dial for one that the node at from has announced,
// by go-redis's rules. An IPv6 host gets its brackets. An empty host is from's, and
// so is a loopback host if from is on another machine. Port 0 is from's port.
func Resolve(addr, from string) string {
	colon := strings.LastIndexByte(addr, ':')
	if colon < 0 {
		return addr
	}
	host := strings.Trim(addr[:colon], "[]")
	port := addr[colon+1:]
	if fromHost, fromPort, err := net.SplitHostPort(from); err == nil {
		if host == "" || (net.ParseIP(host).IsLoopback() && !isThisMachine(fromHost)) {
			host = fromHost
		}
		if port == "0" {
			port = fromPort
		}
	}
	return net.JoinHostPort(host, port)
}

// RedirectAddr returns the address in a MOVED or ASK reply of the node at from.
func RedirectAddr(reply, from string) string {
	return Resolve(reply[strings.LastIndexByte(reply, ' ')+1:], from)
}

// Misdirected reports whether an error reply on a connection to addr calls for a new
// connection. Either this one has been logged out, or its server has been demoted and
// addr may lead to another by now, as a DNS name does after a failover.
func Misdirected(reply, addr string) bool {
	switch errorreply.Code(reply) {
	case "NOAUTH", "READONLY", "MASTERDOWN":
		return true
	case "MOVED":
		return RedirectAddr(reply, addr) == addr
	case errorreply.ScriptMark: // A replica starts a script that has no shebang, and refuses its first write.
		return strings.Contains(reply, "READONLY You can't write against a read only")
	}
	return false
}

func isThisMachine(host string) bool {
	host = strings.ToLower(host)
	return host == "" || net.ParseIP(host).IsLoopback() || host == "localhost" || strings.HasSuffix(host, ".docker.internal")
}
