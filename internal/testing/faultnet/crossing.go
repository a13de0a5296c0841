package faultnet

import "time"

// A crossing takes a conn's writes over the distance and through the link's bandwidth, and
// hands them to its uplink. It does not wait for the server, whose kernel takes bytes while
// the server itself is stalled or busy. Its methods need the conn's mu.
type crossing struct {
	to      *uplink
	queue   queue
	booking booking // on the link
}

func (x *crossing) send(p []byte) {
	l := x.to.conn.link
	arrival := time.Now().Add(l.path.out())
	if x.queue.bytes == 0 && l.up.unlimited() {
		x.to.receive(p, arrival)
		return
	}
	if x.queue.push(p, arrival); len(x.queue.segments) == 1 {
		x.booking.wakeAt(arrival)
	}
}

// run takes mu, and hands over what is through.
func (x *crossing) run() {
	c := x.to.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	for x.queue.bytes > 0 && c.reachesServer() {
		first := x.queue.segments[0]
		if !passed(first.arrival) {
			x.booking.wakeAt(first.arrival)
			return
		}
		if x.booking.bytes == 0 {
			x.booking.bytes = min(len(first.data), c.link.up.turn(packetSize))
			x.booking.due = c.link.up.reserve(x.booking.bytes, first.arrival)
		}
		if !passed(x.booking.due) {
			x.booking.wakeAt(x.booking.due)
			return
		}
		x.to.receive(first.data[:x.booking.bytes], x.booking.due)
		x.queue.drop(x.booking.bytes)
		x.booking.bytes = 0
	}
	x.queue = queue{}
	x.to.start(time.Now()) // It ends a connection that has nothing more to send.
}
