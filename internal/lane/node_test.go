package lane

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/bubble"
)

// A fakeConn is a Conn whose server is the test. The Node uses it from timers too, and the
// passing of virtual time orders no memory accesses, so the test reads it under mu.
type fakeConn struct {
	replies chan []byte
	closed  chan struct{}
	unread  []byte
	returns chan struct{} // if it is not nil, each Write waits for a token once it has taken its bytes

	mu      sync.Mutex
	written []byte
	reset   bool
}

func (c *fakeConn) Read(p []byte, _ time.Time) (int, error) {
	for len(c.unread) == 0 {
		var open bool
		select {
		case c.unread, open = <-c.replies:
		case <-c.closed:
		}
		if !open {
			return 0, io.EOF
		}
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *fakeConn) Write(p []byte, _ time.Time) (int, error) {
	c.mu.Lock()
	c.written = append(c.written, p...)
	c.mu.Unlock()
	if c.returns != nil {
		select {
		case <-c.returns:
		case <-c.closed:
			return len(p), io.ErrClosedPipe
		}
	}
	return len(p), nil
}

func (c *fakeConn) Close(reset bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isClosed() {
		c.reset = reset
		close(c.closed)
	}
	return nil
}

func (c *fakeConn) Readable() bool            { return len(c.replies) > 0 }
func (*fakeConn) CanPause(int) bool           { return false }
func (*fakeConn) Peer() string                { return "" }
func (*fakeConn) Expired(_, _ time.Time) bool { return false }
func (*fakeConn) Misdirected([]byte) bool     { return false }

func (c *fakeConn) answer(replies string) {
	c.replies <- []byte(replies)
	synctest.Wait()
}

func (c *fakeConn) hangUp() {
	close(c.replies)
	synctest.Wait()
}

func (c *fakeConn) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

func (c *fakeConn) wasReset() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.reset
}

func (c *fakeConn) received() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.written)
}

func (c *fakeConn) pings() int { return bytes.Count(c.received(), pingRequest) }

// sleep lets d pass, and waits for the timers that are due at its end.
func sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// A bench is a Node in virtual time, whose dials succeed at once.
type bench struct {
	*Node
	sent      int
	dialsHang atomic.Bool // until the test is over
	over      chan struct{}

	dialling sync.Mutex // guards dialled
	dialled  []*fakeConn
}

func onBench(t *testing.T, cfg Config, test func(b *bench)) {
	bubble.Test(t, func(*testing.T) {
		b := &bench{over: make(chan struct{})}
		defer close(b.over)
		b.Node = NewNode(Transport{Dial: b.dial}, &cfg, func() {})
		defer b.Close(io.EOF)
		test(b)
	})
}

func (b *bench) dial(context.Context, *Progress) (Conn, error) {
	if b.dialsHang.Load() {
		<-b.over
		return nil, io.EOF
	}
	conn := &fakeConn{replies: make(chan []byte, 64), closed: make(chan struct{})}
	b.dialling.Lock()
	defer b.dialling.Unlock()
	b.dialled = append(b.dialled, conn)
	return conn, nil
}

func (b *bench) conns() []*fakeConn {
	b.dialling.Lock()
	defer b.dialling.Unlock()
	return slices.Clone(b.dialled)
}

func (b *bench) conn(i int) *fakeConn { return b.conns()[i] }

// send submits c as one command, with a request that is its own unless it has one.
func (b *bench) send(c *Chunk) *Chunk {
	if b.sent++; c.Request == nil {
		c.Request = fmt.Appendf(nil, "<request %d>", b.sent)
	}
	c.Commands, c.Items, c.Caller = 1, max(c.Items, 1), NewCaller()
	b.Submit(c, time.Now())
	synctest.Wait()
	return c
}

// connOf returns the latest connection that c's request was written to, or nil.
func (b *bench) connOf(c *Chunk) *fakeConn {
	for _, conn := range slices.Backward(b.conns()) {
		if bytes.Contains(conn.received(), c.Request) {
			return conn
		}
	}
	return nil
}

const okReply = "+OK\r\n"

func bulkReply(size int) string { return fmt.Sprintf("$%d\r\n%s\r\n", size, make([]byte, size)) }

func read() *Chunk    { return &Chunk{} }
func write() *Chunk   { return &Chunk{Writes: true, SmallReplies: true} }
func command() *Chunk { return &Chunk{Writes: true} }

func TestTheLaneOfAChunk(t *testing.T) {
	for c, want := range map[*Chunk]kind{
		{Items: smallItems}:                reads,
		{Writes: true, SmallReplies: true}: writes,
		{Writes: true}:                     commands,
		{Pausable: true}:                   commands,
		{Items: smallItems + 1}:            bulkReads,
		{ReplyBytes: smallBytes + 1}:       bulkReads,
		{Streamed: true}:                   bulkReads,
		{NoResend: true}:                   bulkReads,
		{Pausable: true, Streamed: true}:   bulkWrites,
		{Writes: true, Request: make([]byte, smallBytes+1), SmallReplies: true}: bulkWrites,
	} {
		assert.Equal(t, want, c.kind())
	}
}

func TestEachLaneHasItsOwnConnection(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		for i, make := range []func() *Chunk{
			read, write, command, func() *Chunk { return &Chunk{Items: 500} }, func() *Chunk { return &Chunk{Items: 500, Writes: true} },
		} {
			first, second := b.send(make()), b.send(make())
			require.Len(t, b.conns(), i+1)
			assert.Same(t, b.conn(i), b.connOf(first))
			assert.Same(t, b.conn(i), b.connOf(second))
		}
	})
}

func TestALaneTakesOverAnIdleConnectionButNotThatOfTheReads(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		b.connOf(b.send(&Chunk{Background: true, Context: context.Background()})).answer(okReply)
		b.connOf(b.send(write())).answer(okReply)
		b.connOf(b.send(read())).answer(okReply)
		require.Len(t, b.conns(), 1)
		assert.NotSame(t, b.conn(0), b.connOf(b.send(write())))
	})
}

func TestALaneThatHasLostItsConnectionGetsAnotherInTheBackground(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		b.connOf(b.send(write())).answer(okReply)
		b.connOf(b.send(read())).answer(okReply)
		sleep(time.Second)
		assert.Equal(t, 2, b.Stats().Conns)
	})
}

func TestWarmDialsTwoConnections(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		b.Warm(context.Background())
		assert.Equal(t, 2, b.Stats().Conns)
	})
}

func TestConnectSendsNothingAndLeavesTheConnectionToAnyLane(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		require.NoError(t, b.Connect(context.Background()))
		c := b.send(write())
		require.Len(t, b.conns(), 1)
		assert.Equal(t, c.Request, b.conn(0).received())
		b.Close(io.ErrClosedPipe)
		assert.ErrorIs(t, b.Connect(context.Background()), io.ErrClosedPipe)
	})
}

func TestLanesShareAConnectionWhenThereCanBeNoOther(t *testing.T) {
	onBench(t, Config{MaxConns: 1}, func(b *bench) {
		chunks := []*Chunk{b.send(read()), b.send(write()), b.send(&Chunk{Items: 500}), b.send(read())}
		require.Len(t, b.conns(), 1)
		for _, c := range chunks {
			b.conn(0).answer(okReply)
			assert.True(t, c.Back())
		}
	})
}

func TestAConnectionIsAskedForNoMoreThanAServerWillBuffer(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		half := func() *Chunk { return b.send(&Chunk{ReplyBytes: maxAsked / 2}) }
		assert.Same(t, b.connOf(half()), b.connOf(half()))
		assert.NotSame(t, b.conn(0), b.connOf(half()))
		lastTry := b.send(&Chunk{NoResend: true})
		b.send(&Chunk{Items: 500})
		assert.Equal(t, lastTry.Request, b.connOf(lastTry).received())
	})
}

func TestALaneExpectsRepliesLikeItsLatest(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		for range 8 {
			b.connOf(b.send(read())).answer(bulkReply(10_000))
		}
		assert.InDelta(t, 10_000, b.send(read()).asked, 100)
	})
}

func TestALargeReplyTakesItsConnectionAndItsRequestOutOfTheSmallLane(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		large, reply := b.send(command()), bulkReply(1<<20)
		b.conn(0).answer(reply[:100])
		small := b.send(command())
		assert.NotSame(t, b.conn(0), b.connOf(small))
		b.conn(0).answer(reply[100:])
		b.connOf(small).answer(okReply)

		again := func() *Chunk { return b.send(&Chunk{Writes: true, Request: large.Request}) }
		assert.Equal(t, bulkWrites, again().lane.kind)
		b.conn(0).answer(okReply)
		assert.Equal(t, commands, again().lane.kind, "its last reply was small")
	})
}

func TestWhatAHangUpCosts(t *testing.T) {
	for name, c := range map[string]struct {
		used   bool // the connection has answered before
		chunks []*Chunk
		reply  string
		want   Outcome
	}{
		"a new connection":            {false, []*Chunk{read()}, "", Broken},
		"one that may have been dead": {true, []*Chunk{read()}, "", Recalled},
		"in the middle of a reply":    {true, []*Chunk{read()}, "$5\r\nab", Broken},
		"perhaps for another's sake":  {false, []*Chunk{read(), read()}, "$5\r\nab", Recalled},
		"the last try":                {true, []*Chunk{{NoResend: true}}, "", Broken},
	} {
		t.Run(name, func(t *testing.T) {
			onBench(t, Config{MaxConns: 1}, func(b *bench) {
				if c.used {
					b.connOf(b.send(read())).answer(okReply)
				}
				for _, chunk := range c.chunks {
					b.send(chunk)
				}
				b.conn(0).answer(c.reply)
				b.conn(0).hangUp()
				for _, chunk := range c.chunks {
					assert.Equal(t, c.want, chunk.Outcome)
					assert.ErrorIs(t, chunk.Err, io.EOF)
				}
			})
		})
	}
}

func TestBytesThatNoCommandAskedForEndAConnection(t *testing.T) {
	for stray, ends := range map[string]bool{okReply: true, "$5\r\nab": true, ">1\r\n:1\r\n": false, ">1\r\n:1\r\n$": true} {
		onBench(t, Config{}, func(b *bench) {
			b.connOf(b.send(read())).answer(okReply)
			b.conn(0).answer(stray)
			sleep(time.Millisecond)
			next := b.send(read())
			assert.Equal(t, ends, b.conn(0).isClosed(), "%q", stray)
			b.connOf(next).answer("+mine\r\n")
			assert.Equal(t, "mine", string(next.Values[0].Data))
		})
	}
}

func TestOnlyAConnectionWithRequestsUnansweredIsReset(t *testing.T) {
	onBench(t, Config{ReadTimeout: noticeable}, func(b *bench) {
		b.connOf(b.send(read())).answer(okReply)
		b.DropIdle()
		lost := b.send(write())
		<-lost.Caller.C
		synctest.Wait()
		assert.Equal(t, Down, lost.Outcome)
		require.True(t, b.conn(0).isClosed() && b.conn(1).isClosed())
		assert.False(t, b.conn(0).wasReset())
		assert.True(t, b.conn(1).wasReset())
	})
}

func TestAStreamGetsOneRoundTripAheadWhileThereAreSmallCalls(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		conn := b.connOf(b.send(read()))
		sleep(300 * time.Microsecond)
		conn.answer(okReply)
		assert.Equal(t, 300, b.StreamShare())
		sleep(2 * noticeable)
		assert.Greater(t, b.StreamShare(), 1<<30)
	})
}

func TestAReplyThatComesBeforeItsWriteHasReturnedLeavesTheRequestReusable(t *testing.T) {
	for name, endWrite := range map[string]func(*fakeConn){
		"it returns":   func(conn *fakeConn) { conn.returns <- struct{}{} },
		"it times out": func(*fakeConn) { sleep(2 * time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			onBench(t, Config{WriteTimeout: time.Second}, func(b *bench) {
				require.NoError(t, b.Connect(context.Background()))
				conn := b.conn(0)
				conn.returns = make(chan struct{}, 1)
				conn.returns <- struct{}{}
				c := b.send(&Chunk{Writes: true, Request: make([]byte, 2*bufferSize)})
				require.Len(t, conn.received(), len(c.Request))
				conn.answer(okReply)
				require.False(t, c.Back())

				endWrite(conn)
				synctest.Wait()
				require.True(t, c.Back())
				assert.Equal(t, Answered, c.Outcome)
				assert.False(t, c.Borrowed)
			})
		})
	}
}

func TestADialThatHangsDoesNotDelayTheReplacementOfAResetConnection(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		b.connOf(b.send(read())).answer(okReply)
		b.send(read())
		b.dialsHang.Store(true)
		waiting := b.send(write())
		b.dialsHang.Store(false)
		b.conn(0).hangUp()
		assert.NotNil(t, b.connOf(waiting))
	})
}

func TestAConnectionThatIsServedLateAfterAStallKeepsItsReads(t *testing.T) {
	for late, want := range map[time.Duration]Outcome{noticeable - tick: Answered, 2 * noticeable: Recalled} {
		onBench(t, Config{}, func(b *bench) {
			b.connOf(b.send(read())).answer(okReply)
			first := b.send(read())
			second := b.send(read())
			b.connOf(first).answer(okReply)
			sleep(2 * noticeable)
			b.connOf(b.send(&Chunk{Writes: true, Deadline: time.Now().Add(longSilence / 2)})).answer(okReply)
			sleep(late)
			b.connOf(second).answer(okReply)
			require.True(t, second.Back())
			assert.Equal(t, want, second.Outcome)
		})
	}
}

func TestTheClockMovesBetweenARefusalAndTheNextDial(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		refuse := func(context.Context, *Progress) (Conn, error) { return nil, io.EOF }
		b := bench{Node: NewNode(Transport{Dial: refuse}, &Config{}, func() {})}
		defer b.Close(io.EOF)
		b.send(read())
		b.send(read())
		assert.Equal(t, 1, b.Stats().Dials)
		sleep(2 * tick)
		assert.Equal(t, 2, b.Stats().Dials)
	})
}

// stall leaves the reads' connection, which has just answered, owing a reply.
func (b *bench) stall() *fakeConn {
	conn := b.connOf(b.send(read()))
	b.send(read())
	conn.answer(okReply)
	return conn
}

func TestAQuietConnectionIsPingedEverMoreRarelyWhileWorkIsHeldBack(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		conn := b.stall()
		sleep(2 * noticeable)
		assert.Zero(t, conn.pings())
		require.Nil(t, b.connOf(b.send(read())))
		sleep(2 * tick)
		assert.Equal(t, 1, conn.pings())
		sleep(10 * noticeable)
		assert.Equal(t, 3, conn.pings())
	})
}

func TestAShortStallOfAConnectionInUseCostsTheNodeNoProbe(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		b.Warm(context.Background())
		idle := b.conn(0)
		if b.stall() == idle {
			idle = b.conn(1)
		}
		sleep(probeInterval - 2*tick)
		assert.Zero(t, idle.pings())
		assert.Equal(t, 2, b.Stats().Dials)
		sleep(4 * tick)
		assert.Equal(t, 1, idle.pings())
		assert.Equal(t, 3, b.Stats().Dials)
	})
}

func TestOneDialFollowsAResetOfSeveralConnections(t *testing.T) {
	onBench(t, Config{}, func(b *bench) {
		b.connOf(b.send(read())).answer(okReply)
		b.connOf(b.send(write())).answer(okReply)
		b.send(read())
		b.dialsHang.Store(true)
		b.conn(0).hangUp()
		b.send(read())
		require.Equal(t, 3, b.Stats().Dials)
		b.conn(1).hangUp()
		assert.Equal(t, 3, b.Stats().Dials)
	})
}

func TestAChunkThatADialHasLeftNoTimeGoesAfterTheFirstReply(t *testing.T) {
	now := time.Now()
	l := &lane{latency: latency{least: noticeable}}
	late := &Chunk{QueuedAt: now.Add(-2 * tick), Deadline: now.Add(noticeable - 1)}
	timely := &Chunk{QueuedAt: now.Add(-tick), Deadline: now.Add(noticeable)}
	l.push(late, now)
	l.push(timely, now)
	l.connected(tick, now)
	assert.Same(t, late, l.next(now), "after a quick dial")
	l.connected(2*noticeable, now)
	assert.Same(t, timely, l.next(now))
	l.observe(&entry{sentAt: now, sample: sample{cost: 1, budget: noticeable}}, now)
	assert.Same(t, late, l.next(now))
}
