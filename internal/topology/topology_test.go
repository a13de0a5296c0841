package topology

import (
	"context"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
)

// A source has no connections, and gives the layout that its func does.
type source func(context.Context, *Table) (Layout, error)

func (source) Transport(string) lane.Transport                        { return lane.Transport{} }
func (s source) Layout(ctx context.Context, t *Table) (Layout, error) { return s(ctx, t) }

func allOn(nodes ...Endpoint) Layout {
	return Layout{Ranges: []Range{{End: NumSlots - 1, Nodes: nodes}}}
}

func TestAddressesAreSpelledAsGoRedisDoes(t *testing.T) {
	for _, c := range [][3]string{
		{"MOVED 1 10.0.0.1:7001", "[::1]:7000", "10.0.0.1:7001"},
		{"ASK 1 node.example:7001", "[::1]:7000", "node.example:7001"},
		{"MOVED 1 :7001", "[::1]:7000", "[::1]:7001"},
		{"MOVED 1 fd00::2:7001", "[::1]:7000", "[fd00::2]:7001"},
		{"MOVED 1 ?:7001", "[::1]:7000", "?:7001"},
		{"ASK 1 127.0.0.1:7001", "seed.example:7000", "seed.example:7001"},
		{"ASK 1 127.0.0.1:7001", "localhost:7000", "127.0.0.1:7001"},
		{"MOVED 1 node.example:0", "seed.example:7000", "node.example:7000"},
	} {
		assert.Equal(t, c[2], RedirectAddr(c[0], c[1]))
	}
}

func TestParseSlots(t *testing.T) {
	parse := func(reply string) (Layout, error) {
		values, _, _, err := new(resp.Decoder).Decode(nil, []byte(reply), 1)
		require.NoError(t, err)
		return ParseSlots(values, "seed:1")
	}
	layout, err := parse("*1\r\n*4\r\n:0\r\n:16383\r\n*2\r\n_\r\n:7\r\n*4\r\n+b\r\n:8\r\n+id\r\n%1\r\n+availability-zone\r\n+east\r\n")
	require.NoError(t, err)
	assert.Equal(t, allOn(Endpoint{Addr: "seed:7"}, Endpoint{Addr: "b:8", ID: "id", Zone: "east"}), layout)
	for _, reply := range []string{"*0\r\n", "+OK\r\n", "*1\r\n:1\r\n", "*1\r\n*3\r\n:0\r\n:1\r\n*0\r\n", "*1\r\n*3\r\n:0\r\n:16384\r\n*2\r\n+a\r\n:1\r\n"} {
		_, err := parse(reply)
		assert.ErrorIs(t, err, ErrNoLayout, "%q", reply)
	}
}

func TestOwnersMatchAPlainTable(t *testing.T) {
	seed := uint64(time.Now().UnixNano())
	t.Log("seed", seed)
	random, table := rand.New(rand.NewPCG(seed, 0)), New(source(nil), Config{})
	nodes := []*Node{table.Node("a:1"), table.Node("b:1"), table.Node("c:1")}
	want := make([]*Node, NumSlots)
	for range 100 {
		start, n := random.IntN(NumSlots), nodes[random.IntN(len(nodes))]
		end := min(start+random.IntN(1<<random.IntN(14)), NumSlots-1)
		table.owners.set(start, end, n)
		for slot := start; slot <= end; slot++ {
			want[slot] = n
		}
		for slot, owner := range want {
			if table.Owner(uint16(slot)) != owner {
				t.Fatalf("slot %d has the wrong owner", slot)
			}
		}
	}
}

func TestRefreshesAreSpacedAndAnnounceAChange(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var asked atomic.Int32
		table := New(source(func(context.Context, *Table) (Layout, error) {
			if asked.Add(1) < 4 {
				return allOn(Endpoint{Addr: "old:1"}), nil
			}
			return allOn(Endpoint{Addr: "new:1"}), nil
		}), Config{ReloadInterval: time.Minute})
		require.NoError(t, table.Await(t.Context(), time.Now()))
		changed := table.Changed()
		for range 1000 {
			table.RefreshSoon()
			time.Sleep(time.Millisecond)
		}
		<-changed
		assert.Equal(t, "new:1", table.Owner(0).Addr)
		time.Sleep(time.Hour)
		assert.InDelta(t, 7, asked.Load(), 1, "five a second, and none unasked")

		before := asked.Load()
		require.NoError(t, table.Await(t.Context(), time.Now()))
		synctest.Wait()
		assert.Equal(t, before+1, asked.Load(), "a call has an old table refreshed")
	})
}

func TestACallThatJustMissesTheFirstLayoutWaitsForNoOther(t *testing.T) {
	table := New(source(func(context.Context, *Table) (Layout, error) {
		t.Error("the layout was asked for again")
		return Layout{}, io.EOF
	}), Config{})
	table.refresher.mu.Lock()
	done := make(chan error)
	go func() { done <- table.Await(t.Context(), time.Now()) }()
	time.Sleep(20 * time.Millisecond) // The call finds no layout, and waits for the lock. One that is late passes too.
	table.Apply(allOn(Endpoint{Addr: "a:1"}))
	table.refresher.mu.Unlock()
	assert.NoError(t, <-done)
}

func TestASeedIsAskedSoonWhenEveryKnownNodeHangs(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table := New(source(nil), Config{})
		var layout Layout
		for n := range 26 {
			layout.Ranges = append(layout.Ranges, Range{Start: n, End: n, Nodes: []Endpoint{{ID: string(rune('a' + n)), Addr: string(rune('a'+n)) + ":1"}}})
		}
		table.Apply(layout)
		start := time.Now()
		_, err := table.AskAround(t.Context(), []string{"seed:1"}, func(ctx context.Context, n *Node) (Layout, error) {
			if n.Addr != "seed:1" {
				<-ctx.Done()
				return Layout{}, io.EOF
			}
			return layout, nil
		})
		require.NoError(t, err)
		assert.Equal(t, max(table.Node("a:1").LateAfter(), refreshInterval/2), time.Since(start))
	})
}

func TestReadersPreferTheZoneThenReplicasThenThePrimary(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table := New(source(nil), Config{Replicas: true, Zone: "east", ZoneOf: func(string) string { return "east" }})
		for _, addr := range []string{"far:1", "near:1"} {
			table.Node(addr).replication.checked.Store(true) // there is no server to ask
		}
		table.Apply(allOn(Endpoint{Addr: "primary:1", Zone: "west"}, Endpoint{Addr: "far:1", Zone: "west"}, Endpoint{Addr: "near:1"}))
		for _, want := range []string{"near:1", "far:1", "primary:1"} {
			for pick := range 6 {
				assert.Equal(t, want, table.Owner(0).Reader(pick).Addr)
			}
			table.Node(want).Rest()
		}
		time.Sleep(2 * restTime)
		assert.Equal(t, "near:1", table.Owner(0).Reader(0).Addr)
	})
}

// hanging is a Source whose nodes answer nothing until it is closed.
type hanging chan struct{}

func (h hanging) Transport(string) lane.Transport              { return lane.Transport{Sender: h} }
func (hanging) Layout(context.Context, *Table) (Layout, error) { return Layout{}, io.EOF }
func (hanging) DropIdle()                                      {}

func (h hanging) Send(p *lane.Pipeline) (lane.Outcome, error) {
	p.Release(0, 1)
	<-h
	return lane.Broken, io.EOF
}

func TestCloseEndsAWriteOnANodeThatLeftLongAgo(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		source := make(hanging)
		table := New(source, Config{})
		table.Apply(allOn(Endpoint{Addr: "old:1"}))
		write := &lane.Chunk{Commands: 1, Writes: true, Caller: lane.NewCaller()}
		table.Owner(0).Submit(write, time.Now())
		time.Sleep(2 * forgetAfter)
		table.Apply(allOn(Endpoint{Addr: "new:1"}))
		require.False(t, write.Back())
		table.Close(io.ErrClosedPipe)
		assert.True(t, write.Back())
		close(source)
		time.Sleep(time.Minute)
	})
}

func TestASpanAddsItsSlotsAndNoOthers(t *testing.T) {
	edges := []int{0, 1, 62, 63, 64, 65, 127, 128, 5460, NumSlots - 2, NumSlots - 1}
	for i, start := range edges {
		for _, end := range edges[i:] {
			var got, want SlotSet
			got.AddSpan(Span{start, end})
			for slot := start; slot <= end; slot++ {
				want.Add(slot)
			}
			assert.True(t, got == want, "%d to %d", start, end)
		}
	}
}
