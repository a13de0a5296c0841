package faultnet

import "time"

// The buffer of a downlink starts small, since a test may hold thousands.
const minReadSize, maxReadSize = 1 << 10, 64 << 10

// A downlink carries the server's bytes to a conn. It takes them as the server
// sends them, so that they travel whether or not the client is reading. They
// take turns on the link's bandwidth, and then cross the distance.
//
// The conn's mu guards its fields.
type downlink struct {
	conn  *conn
	queue queue
	room  alarm // wakes run

	ended   bool
	err     error     // that ended it
	errTime time.Time // when the client learns of err
}

// run reads the base connection to its end. What nobody can read any more is
// thrown away, so that the server never waits to write it.
func (d *downlink) run() {
	c := d.conn
	c.readingBase.take()
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.Conn.SetReadDeadline(time.Time{})
	buffer := make([]byte, minReadSize)
	var through time.Time // when the last read was through the link, if more was waiting behind it
	for !d.ended {
		c.mu.Unlock()
		n, err := c.Conn.Read(buffer)
		c.mu.Lock()
		if through.IsZero() {
			through = time.Now()
		}
		through = d.carry(buffer[:n], latest(through, time.Now().Add(-catchUp)))
		if n < len(buffer) {
			through = time.Time{}
		} else if n < maxReadSize {
			buffer = make([]byte, 4*n)
		}
		if err != nil {
			d.ended, d.err, d.errTime = true, err, time.Now().Add(c.link.path.back())
			c.readable.ring()
		}
	}
	if c.closed && !c.sending() {
		_ = c.Conn.Close()
	}
}

// carry queues p, which has been ready since the given time. It returns when p
// was through the link.
func (d *downlink) carry(p []byte, since time.Time) time.Time {
	c, l := d.conn, d.conn.link
	for len(p) > 0 && c.wantsReplies() {
		if d.queue.bytes >= l.window() {
			d.room.wait(&c.mu, time.Time{})
			since = time.Now()
			continue
		}
		n := min(len(p), l.down.turn(packetSize))
		since = l.down.reserve(n, since)
		if d.queue.bytes == 0 {
			c.readable.ring()
		}
		d.queue.push(p[:n], since.Add(l.path.back()))
		p = p[n:]
		for !passed(since) && c.wantsReplies() {
			d.room.wait(&c.mu, since)
		}
	}
	return since
}

// deliver moves what has arrived into p. If that is nothing, it returns when more
// will, or zero if none is under way. It needs mu.
func (d *downlink) deliver(p []byte) (n int, next time.Time, err error) {
	full, now := d.queue.bytes >= sendBuffer, time.Now()
	for n < len(p) && d.queue.bytes > 0 {
		first := d.queue.segments[0]
		if first.arrival.After(now) {
			next = first.arrival
			break
		}
		copied := copy(p[n:], first.data)
		d.queue.drop(copied)
		n += copied
	}
	switch {
	case n > 0 && full:
		d.room.ring()
	case n == 0 && d.queue.bytes == 0 && d.ended:
		if next = d.errTime; passed(next) {
			err = d.err
		}
	}
	return n, next, err
}
