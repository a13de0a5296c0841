package topology

import (
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"
)

var errBadNodes = errors.New("malformed reply to CLUSTER NODES")

// A NodeInfo is a node as one line of CLUSTER NODES describes it.
type NodeInfo struct {
	ID      string
	Addr    string // to dial; "" if it has none
	Primary bool
	Follows string // the ID of a replica's primary
	Failed  bool   // the cluster has agreed that it is down
	Doubted bool   // the node that was asked cannot reach it, and the cluster has yet to agree
	Epoch   uint64 // of two claims to a slot, the one with the higher epoch holds
	Slots   []Span

	// Open slots, with the ID of the node at the other end. Only a node's own line has them.
	Migrating, Importing map[int]string
}

// A Span is the slots from Start to End, both included.
type Span struct{ Start, End int }

// ParseNodes reads the reply to CLUSTER NODES of the node at from, which comes
// first in the result. Nodes that have yet to join are left out.
func ParseNodes(text, from string) ([]NodeInfo, error) {
	const id, addr, flags, follows, epoch, firstSlot = 0, 1, 2, 3, 6, 8
	var lines [][]string
	has := func(fields []string, flag string) bool {
		return slices.Contains(strings.Split(fields[flags], ","), flag)
	}
	for line := range strings.Lines(text) {
		if fields := strings.Fields(line); len(fields) >= firstSlot && !has(fields, "handshake") {
			lines = append(lines, fields)
		}
	}
	self := slices.IndexFunc(lines, func(fields []string) bool { return has(fields, "myself") })
	if self < 0 {
		return nil, errBadNodes
	}
	lines[0], lines[self] = lines[self], lines[0]

	// If the node was reached by the hostname that it announces, so are the others.
	host, _, _ := net.SplitHostPort(from)
	byHostname := host != "" && host == hostnameOf(lines[0][addr])
	nodes := make([]NodeInfo, len(lines))
	for i, fields := range lines {
		n := NodeInfo{ID: fields[id], Primary: has(fields, "master"), Failed: has(fields, "fail"), Doubted: has(fields, "fail?")}
		if fields[follows] != "-" {
			n.Follows = fields[follows]
		}
		if !has(fields, "noaddr") {
			n.Addr = Resolve(announced(fields[addr], byHostname), from)
		}
		var err error
		if n.Epoch, err = strconv.ParseUint(fields[epoch], 10, 64); err != nil {
			return nil, errBadNodes
		}
		for _, field := range fields[firstSlot:] {
			if !n.addSlots(field) {
				return nil, errBadNodes
			}
		}
		nodes[i] = n
	}
	nodes[0].Addr = from
	return nodes, nil
}

// addSlots takes "5", "5-9", "[5->-ID]" or "[5-<-ID]", and reports whether it was one.
func (n *NodeInfo) addSlots(field string) bool {
	field, target, migrating := strings.Cut(strings.Trim(field, "[]"), "->-")
	field, source, importing := strings.Cut(field, "-<-")
	first, last, isSpan := strings.Cut(field, "-")
	if !isSpan {
		last = first
	}
	start, startErr := strconv.Atoi(first)
	end, endErr := strconv.Atoi(last)
	switch {
	case startErr != nil || endErr != nil || start > end || end >= NumSlots:
		return false
	case migrating:
		n.Migrating = withEntry(n.Migrating, start, target)
	case importing:
		n.Importing = withEntry(n.Importing, start, source)
	default:
		n.Slots = append(n.Slots, Span{start, end})
	}
	return true
}

func withEntry(open map[int]string, slot int, id string) map[int]string {
	if open == nil {
		open = map[int]string{}
	}
	open[slot] = id
	return open
}

// announced returns the host and port in "ip:port@busport,hostname".
func announced(field string, byHostname bool) string {
	addr, _, _ := strings.Cut(field, "@")
	if name := hostnameOf(field); byHostname && name != "" {
		return name + ":" + addr[strings.LastIndexByte(addr, ':')+1:]
	}
	return addr
}

func hostnameOf(field string) string {
	_, rest, _ := strings.Cut(field, ",")
	name, _, _ := strings.Cut(rest, ",")
	return name
}
