package lane

import "hash/maphash"

const (
	// maxAsked bounds the replies that several chunks may expect on one connection. A server
	// keeps them in a buffer, and closes the connection if that grows past its limit.
	maxAsked = 8 << 20

	// A server closes a connection that sends a value above its proto-max-bulk-len, which
	// can be as low as this.
	safeValue = 1 << 20

	// maxRemembered bounds the requests in a sizes.
	maxRemembered = 1024
)

var hashSeed = maphash.MakeSeed()

// sizes has the bytes of the replies to small requests that turned out to have large
// ones, by the hash of the request. The next such request then takes a bulk lane.
// Node.mu guards it.
type sizes map[uint64]int

// recall sets the ReplyBytes of c, if an equal request has had a large reply.
func (s sizes) recall(c *Chunk) {
	if len(s) > 0 && c.kind()&bulk == 0 {
		size := s[maphash.Bytes(hashSeed, c.Request)]
		c.remembered = size > 0
		c.ReplyBytes = max(c.ReplyBytes, size)
	}
}

// learn takes the replies that c has received, or been told to expect.
func (s sizes) learn(c *Chunk) {
	l := c.lane
	answered := c.Answered == c.Commands
	switch {
	case c.Received > smallBytes && (c.remembered || l.kind&bulk == 0):
		if len(s) == maxRemembered {
			clear(s)
		}
		s[maphash.Bytes(hashSeed, c.Request)] = c.Received
	case c.remembered && answered:
		delete(s, maphash.Bytes(hashSeed, c.Request))
	}
	if answered && c.ReplyBytes == 0 { // One odd reply moves it only a step.
		l.itemSize = min(max(c.Received/max(c.Items, 1), l.itemSize/4), 4*l.itemSize+itemCost)
	}
}

// asks returns how much of maxAsked c takes up. All of it gives c a connection to itself,
// which it gets if it may be one that has a server close its connection.
func asks(c *Chunk) int {
	if c.NoResend || len(c.Request) > c.Items*safeValue {
		return maxAsked
	}
	return max(c.ReplyBytes, c.Items*c.lane.itemSize, 1)
}
