package faultnet

import "time"

// A crossing takes a conn's writes over the distance and through the link's bandwidth, and
// hands them to its uplink. It does not wait for the server, whose kernel takes bytes while
// the server itself is stalled or busy. Its methods need the conn's mu.
type crossing struct {
	to    *uplink
	queue queue
	timer *time.Timer

	booked int       // bytes at the front of the queue that have a turn on the link
	due    time.Time // when that turn ends
}

func (x *crossing) send(p []byte) {
	l := x.to.conn.link
	arrival := time.Now().Add(l.path.out())
	if x.queue.bytes == 0 && l.up.unlimited() {
		x.to.receive(p, arrival)
		return
	}
	if x.queue.push(p, arrival); len(x.queue.segments) == 1 {
		x.runAt(arrival)
	}
}

func (x *crossing) runAt(t time.Time) {
	if x.timer == nil {
		x.timer = time.AfterFunc(time.Until(t), x.run)
	} else {
		x.timer.Reset(time.Until(t))
	}
}

// hurry ends the wait for a turn that was booked under a limit that is gone.
func (x *crossing) hurry() {
	x.due = time.Now()
	if x.timer != nil && x.timer.Stop() {
		x.timer.Reset(0)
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
			x.runAt(first.arrival)
			return
		}
		if x.booked == 0 {
			x.booked = min(len(first.data), c.link.up.turn(packetSize))
			x.due = c.link.up.reserve(x.booked, first.arrival)
		}
		if !passed(x.due) {
			x.runAt(x.due)
			return
		}
		x.to.receive(first.data[:x.booked], x.due)
		x.queue.drop(x.booked)
		x.booked = 0
	}
	x.queue = queue{}
	x.to.start()
}
