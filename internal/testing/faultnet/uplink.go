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
	busy     bool // forward is running, or the timer will run it
	timer    *time.Timer
	err      error // why the server takes no more

	commands commandScanner
	greeted  bool      // the handshake has been paid for
	booked   int       // bytes at the front of the queue that have had their turn
	due      time.Time // when that turn ends
}

func newUplink(c *conn) *uplink {
	u := &uplink{conn: c}
	u.crossing.to = u
	return u
}

// bytes returns how many have been written and have not been given to the server.
func (u *uplink) bytes() int { return u.crossing.queue.bytes + u.queue.bytes }

// receive takes bytes that are at the server from the given time.
func (u *uplink) receive(p []byte, arrival time.Time) {
	u.queue.push(p, arrival)
	if !u.busy && u.conn.reachesServer() {
		u.busy = true
		u.forwardAt(u.queue.segments[0].arrival)
	}
}

// start has forward run, which ends a connection that has nothing more to send.
func (u *uplink) start() {
	if !u.busy {
		u.busy = true
		u.forwardAt(time.Now())
	}
}

func (u *uplink) forwardAt(t time.Time) {
	if u.timer == nil {
		u.timer = time.AfterFunc(time.Until(t), u.forward)
	} else {
		u.timer.Reset(time.Until(t))
	}
}

// hurry ends the wait for a turn that was booked under faults that are gone.
func (u *uplink) hurry() {
	u.crossing.hurry()
	u.due = time.Now()
	if u.timer != nil && u.timer.Stop() {
		u.timer.Reset(0)
	}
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
			u.forwardAt(first.arrival)
			return
		}
		if u.booked == 0 && c.link.paused.Load() {
			if at := pausable.FindIndex(first.data); at != nil {
				first.data = first.data[:at[0]]
			}
			if len(first.data) == 0 && c.closed {
				break
			}
			if len(first.data) == 0 {
				u.forwardAt(now.AddDate(1, 0, 0)) // hurry cuts it short
				return
			}
		}
		if u.booked == 0 {
			u.book(first)
		}
		if u.due.After(now) {
			u.forwardAt(u.due)
			return
		}
		c.mu.Unlock()
		_, err := c.Conn.Write(first.data[:u.booked])
		c.mu.Lock()
		u.queue.drop(u.booked)
		u.booked, u.err = 0, err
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
	u.booked, u.due = n, s.arrival
	if !u.greeted {
		u.greeted = true
		u.due = l.node.occupy(u.conn.handshake, u.due)
	}
	u.due = l.node.reserve(commands, u.due)
}
