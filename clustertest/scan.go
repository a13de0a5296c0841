package clustertest

import (
	"hash/maphash"
	"slices"
	"strconv"
)

// maxPages limits the pages of one scan, each of which costs a look at every
// key. COUNT is only a hint to a real server too.
const maxPages = 64

// answerScan pages through a node's keys, where miniredis gives all at once. As
// on a real server, a cursor is a place in an order that is fixed until the node
// restarts, and MATCH and TYPE filter a page after it is chosen.
func (s *session) answerScan(cmd command) {
	store := s.cluster.store
	if len(cmd) < 2 {
		s.forward(cmd) // for the error
		return
	}
	cursor, err := strconv.ParseUint(cmd[1], 10, 64)
	if err != nil {
		s.peer.WriteError("ERR invalid cursor")
		return
	}
	options := cmd[2:]
	count, filtered := 10, false
	for option := range slices.Chunk(options, 2) {
		if value := after(option, "COUNT"); len(value) > 0 {
			count, _ = strconv.Atoi(value[0])
		} else {
			filtered = true
		}
	}
	keys := store.keys(s.node.db())
	matches := keys
	if filtered || count <= 0 { // miniredis applies the filters, or words the error
		reply := store.capture(s.peer, slices.Concat(command{"SCAN", "0"}, options)...)
		if isError(reply) {
			s.peer.WriteRaw(reply)
			return
		}
		matches = elements(elements(reply)[1])
		for i, match := range matches {
			matches[i] = textOf(match)
		}
	}

	place := s.node.scanOrder()
	next := pageEnd(keys, place, cursor, max(count, len(keys)/maxPages))
	page := slices.DeleteFunc(matches, func(key string) bool {
		at := place(key)
		return at < cursor || next != 0 && at >= next
	})
	s.peer.WriteLen(2)
	s.peer.WriteBulk(strconv.FormatUint(next, 10))
	s.peer.WriteStrings(page)
}

// scanOrder returns a function that gives each key its place, which is not zero.
func (n *node) scanOrder() func(key string) uint64 {
	return func(key string) uint64 { return maphash.String(n.scanSeed, key)>>1 | 1 }
}

// pageEnd returns the place of the first key after a page, or zero if none is.
func pageEnd(keys []string, place func(string) uint64, cursor uint64, count int) uint64 {
	var places []uint64
	for _, key := range keys {
		if at := place(key); at >= cursor {
			places = append(places, at)
		}
	}
	if len(places) <= count {
		return 0
	}
	slices.Sort(places)
	return places[count]
}
