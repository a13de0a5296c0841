package faultnet

import (
	"regexp"
	"time"
)

// pausable finds the name of a command that waits while writes are paused.
var pausable = regexp.MustCompile(`(?i)\r\n(m?set|eval|evalsha|multi|del\w*|unlink|incr\w*|p?expire|[lr]push|hset)\r\n`)

// An uplink carries a conn's writes to the server. Each makes its crossing, and
// then takes turns on the server's time.
//
// It waits on a timer and not in a goroutine, so a synctest bubble can end while
// a closed connection still has bytes under way. Its methods need the conn's mu.
type uplink struct {
	conn     *conn
	crossing crossing
	queue    queue
	busy     bool    // forward is running, or the timer will run it
	booking  booking // on the server's time
	err      error   // why the server takes no more

	commands commandScanner
	greeted  bool // the handshake has been paid for
}

func newUplink(c *conn) *uplink {
	u := &uplink{conn: c}
	u.booking.wake = u.forward
	u.crossing.to = u
	u.crossing.booking.wake = u.crossing.run
	return u
}

// bytes returns how many have been written and have not been given to the server.
func (u *uplink) bytes() int { return u.crossing.queue.bytes + u.queue.bytes }

// receive takes bytes that are at the server from the given time.
func (u *uplink) receive(p []byte, arrival time.Time) {
	u.queue.push(p, arrival)
	if u.conn.reachesServer() {
		u.start(u.queue.segments[0].arrival)
	}
}

// start has forward run at t, unless it is under way.
func (u *uplink) start(t time.Time) {
	if !u.busy {
		u.busy = true
		u.booking.wakeAt(t)
	}
}

// hurry ends the waits for the link and for the server.
func (u *uplink) hurry() {
	u.crossing.booking.hurry()
	u.booking.hurry()
}

// forward takes mu, and gives the server what is due. After the last byte it ends
// the connection, if that was closed or cut meanwhile.
func (u *uplink) forward() {
	c := u.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	for u.queue.bytes > 0 && c.reachesServer() && u.err == nil {
		first, now := u.queue.segments[0], time.Now()
		if first.arrival.After(now) {
			u.booking.wakeAt(first.arrival)
			return
		}
		if u.booking.bytes == 0 && c.link.paused.Load() {
			if at := pausable.FindIndex(first.data); at != nil {
				first.data = first.data[:at[0]]
			}
			if len(first.data) == 0 && c.closed {
				break
			}
			if len(first.data) == 0 {
				u.booking.wakeAt(now.AddDate(1, 0, 0)) // hurry cuts it short
				return
			}
		}
		if u.booking.bytes == 0 {
			u.book(first)
		}
		if u.booking.due.After(now) {
			u.booking.wakeAt(u.booking.due)
			return
		}
		c.mu.Unlock()
		_, err := c.Conn.Write(first.data[:u.booking.bytes])
		c.mu.Lock()
		u.queue.drop(u.booking.bytes)
		u.booking.bytes = 0
		u.err = err
		c.writable.ring()
	}
	u.busy = false
	if (c.closed || c.state == cut) && !c.sending() {
		c.hangUp()
	}
}

// book takes one turn for the start of s.
func (u *uplink) book(s segment) {
	l := u.conn.link
	n, commands := u.commands.scan(s.data, l.node.turn(1))
	u.booking.bytes = n
	u.booking.due = s.arrival
	if !u.greeted {
		u.greeted = true
		u.booking.due = l.node.occupy(u.conn.handshake, u.booking.due)
	}
	u.booking.due = l.node.reserve(commands, u.booking.due)
}
