package faultnet

import (
	"regexp"
	"time"
)

// pausable finds the name of a command that waits while writes are paused.
var pausable = regexp.MustCompile(`(?i)\r\n(m?set|eval|evalsha|multi|del\w*|unlink|incr\w*|p?expire|[lr]push|hset)\r\n`)

// An uplink carries a conn's writes to the server. Each crosses the distance,
// and then takes turns on the link's bandwidth and on the server's time.
//
// It waits on a timer and not in a goroutine, so a synctest bubble can end while
// a closed connection still has bytes under way. Its methods need the conn's mu.
type uplink struct {
	conn  *conn
	queue queue
	busy  bool // forward is running, or the timer will run it
	timer *time.Timer
	err   error // why the server takes no more

	commands commandScanner
	greeted  bool      // the handshake has been paid for
	booked   int       // bytes at the front of the queue that have had their turn
	due      time.Time // when that turn ends
}

func (u *uplink) send(p []byte) {
	u.queue.push(p, time.Now().Add(u.conn.link.path.out()))
	if !u.busy && u.conn.state == live {
		u.busy = true
		u.forwardAt(u.queue.segments[0].arrival)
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
	if c.closed || c.state == cut {
		c.hangUp()
	}
}

// book takes one turn for the start of s.
func (u *uplink) book(s segment) {
	l := u.conn.link
	n, commands := u.commands.scan(s.data[:min(len(s.data), l.up.turn(packetSize))], l.node.turn(1))
	u.booked, u.due = n, l.up.reserve(n, s.arrival)
	if !u.greeted {
		u.greeted = true
		u.due = l.node.occupy(u.conn.handshake, u.due)
	}
	u.due = l.node.reserve(commands, u.due)
}
