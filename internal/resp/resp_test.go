package resp

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// decode feeds stream in pieces of the given sizes, used in turn, and asks for
// want replies at a time. It overwrites each piece afterwards.
func decode(d *Decoder, stream string, want int, sizes ...int) (values []Value, replies int, err error) {
	for turn := 0; stream != "" && err == nil; turn++ {
		piece := []byte(stream[:min(len(stream), sizes[turn%len(sizes)])])
		var used, done int
		values, used, done, err = d.Decode(values, piece, want)
		clear(piece)
		stream, replies = stream[used:], replies+done
	}
	return values, replies, err
}

func describe(values []Value) string {
	var words []string
	for _, v := range values {
		word := []string{"nil", "$", "+", ":", "-", "*", ">", "oversized"}[v.Kind] + string(v.Data)
		if v.Kind == List || v.Kind == Push {
			word += fmt.Sprint(v.Len)
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

var long = strings.Repeat("x", maxSlabValue+1)

var wellFormed = map[string]string{
	"+OK\r\n":                              "+OK",
	"-ERR no\r\n":                          "-ERR no",
	"!6\r\nERR no\r\n":                     "-ERR no",
	":-12\r\n":                             ":-12",
	",1.5\r\n":                             ":1.5",
	"(123456789012345678901\r\n":           ":123456789012345678901",
	"*2\r\n#t\r\n#f\r\n":                   "*2 :1 :0",
	"$0\r\n\r\n":                           "$",
	"$4\r\n\r\n\r\n\r\n":                   "$\r\n\r\n",
	"$513\r\n" + long + "\r\n":             "$" + long,
	"=6\r\ntxt:hi\r\n":                     "$hi",
	"*3\r\n_\r\n$-1\r\n*-1\r\n":            "*3 nil nil nil",
	"*2\r\n*0\r\n~1\r\n$1\r\na\r\n":        "*2 *0 *1 $a",
	"%1\r\n$1\r\nk\r\n*1\r\n-ERR x\r\n":    "*2 $k *1 -ERR x",
	"|1\r\n+k\r\n*1\r\n:1\r\n:2\r\n":       ":2",
	"*2\r\n:1\r\n|1\r\n+k\r\n+v\r\n:2\r\n": "*2 :1 :2",
	">2\r\n$1\r\na\r\n*1\r\n$1\r\nb\r\n>0\r\n+OK\r\n": "+OK",
}

var illFormed = []string{
	"\n", "+OK\n", "?1\r\n", "$\r\n", "$x\r\n", "$-2\r\n", "$+1\r\n", "~-1\r\n", "#x\r\n", "=1\r\na\r\n",
	"$1\r\nabc", "$1\nab\r\n", "$2199023255552\r\n", "*99999999999999999999\r\n",
}

func TestRepliesDecodeAlikeForEverySplit(t *testing.T) {
	for stream, want := range wellFormed {
		for size := 1; size <= 2*len(stream); size++ {
			var d Decoder
			values, replies, err := decode(&d, stream+stream, 1+size%2, size)
			require.NoError(t, err, "%q", stream)
			require.Equal(t, want+" "+want, describe(values))
			require.Equal(t, 2, replies)
			require.True(t, d.Between())
			first, rest := Cut(values)
			require.Equal(t, first, rest)
		}
		for cut := range len(stream) {
			_, replies, err := decode(new(Decoder), stream[:cut], 1, len(stream))
			require.NoError(t, err)
			require.Zero(t, replies, "%q cut at %d", stream, cut)
		}
	}
}

func TestMalformedRepliesAreErrors(t *testing.T) {
	for _, stream := range append(illFormed, "$"+strings.Repeat("x", MaxLine)) {
		for _, size := range []int{1, len(stream)} {
			_, replies, err := decode(new(Decoder), stream, 1, size)
			assert.ErrorIs(t, err, ErrProtocol, "%.40q", stream)
			assert.Zero(t, replies)
		}
	}
}

func TestAValuePastTheLimitsIsDroppedAlone(t *testing.T) {
	nest := func(depth int, inner string) string { return strings.Repeat("*1\r\n", depth) + inner }
	deepest := strings.Repeat("*1 ", MaxDepth)
	for stream, want := range map[string]string{
		nest(MaxDepth, ":1\r\n"):       deepest + ":1",
		nest(MaxDepth+1, ":1\r\n"):     deepest + "oversized",
		nest(100_000, "$3\r\nabc\r\n"): deepest + "oversized",
		"*2\r\n" + nest(MaxDepth, "%1\r\n|1\r\n+k\r\n+v\r\n*0\r\n*2\r\n_\r\n$0\r\n\r\n") + ":2\r\n": "*2 " + deepest[3:] + "oversized :2",
		"*2\r\n+" + strings.Repeat("x", MaxLine) + "\r\n:2\r\n":                                     "*2 oversized :2",
		"-" + strings.Repeat("x", 3*MaxLine) + "\r\n":                                               "oversized",
	} {
		for _, size := range []int{1, 1000, len(stream) + 5} {
			var d Decoder
			values, replies, err := decode(&d, stream+"+OK\r\n", 2, size)
			require.NoError(t, err)
			assert.Equal(t, want+" +OK", describe(values))
			assert.Equal(t, 2, replies)
			assert.True(t, d.Between())
		}
	}

	var d Decoder
	values, _, _, err := d.Decode(nil, []byte("$2147483648\r\n"), 1)
	for piece := make([]byte, 1<<20); d.Pending() > 2 && err == nil; {
		values, _, _, err = d.Decode(values, piece, 1)
		require.Empty(t, d.Room())
	}
	require.NoError(t, err)
	values, _, _, err = d.Decode(values, []byte("\r\n+OK\r\n"), 2)
	require.NoError(t, err)
	assert.Equal(t, "oversized +OK", describe(values))
}

func TestALargeStringIsAllocatedOnceAndReadInPlace(t *testing.T) {
	for _, size := range []int{1 << 20, trustedLength, 5 * trustedLength} {
		var d Decoder
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		values, _, _, err := d.Decode(nil, fmt.Appendf(nil, "$%d\r\nx", size), 1)
		for d.Pending() > 2 && err == nil {
			room := d.Room()
			if len(room) == 0 {
				room = []byte{0}
			}
			room[len(room)-1] = 'y'
			values, _, _, err = d.Decode(values, room, 1)
		}
		require.NoError(t, err)
		values, _, _, err = d.Decode(values, []byte("\r\n"), 1)
		runtime.ReadMemStats(&after)
		require.NoError(t, err)
		require.Len(t, values[0].Data, size)
		assert.Equal(t, "xy", string([]byte{values[0].Data[0], values[0].Data[size-1]}))
		assert.Less(t, int(after.TotalAlloc-before.TotalAlloc), size*3/2)
	}
}

func TestPushPolicies(t *testing.T) {
	const stream = ">1\r\n$1\r\na\r\n+OK\r\n"
	values, replies, err := decode(&Decoder{Pushes: KeepPushes}, stream, 1, 3)
	require.NoError(t, err)
	assert.Equal(t, ">1 $a +OK", describe(values))
	assert.Equal(t, 2, replies)
	_, _, err = decode(&Decoder{Pushes: RejectPushes}, stream, 1, 3)
	assert.ErrorIs(t, err, ErrProtocol)
}

func TestMemoryFollowsTheBytesAndNotTheHeaders(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for _, stream := range []string{"$2000000000\r\nabc", "*2000000000\r\n$1\r\na\r\n", strings.Repeat("%1000000000\r\n", 100)} {
		_, _, err := decode(new(Decoder), stream, 1<<30, 7)
		require.NoError(t, err)
	}
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
}

func TestValuesDoNotOverlap(t *testing.T) {
	values, _, err := decode(new(Decoder), strings.Repeat("$1\r\na\r\n$513\r\n"+long+"\r\n", 20), 40, 5, 700, 3)
	require.NoError(t, err)
	for _, v := range values {
		require.Contains(t, []string{"a", long}, string(v.Data))
		clear(v.Data[:cap(v.Data)])
	}
}

func TestRequestsCanBeReadBack(t *testing.T) {
	first := AppendCommand(nil, "set", "", strings.Repeat("\r\n", 5), long)
	request := AppendInt(AppendArg(AppendArray(slices.Clone(first), 2), []byte("incr")), -7)
	assert.Equal(t, "*2\r\n$4\r\nincr\r\n$2\r\n-7\r\n", string(request[len(first):]))

	n, rest := CutArray(string(request))
	args := make([]string, n)
	for i := range args {
		args[i], rest = CutArg(rest)
	}
	assert.Equal(t, []string{"set", "", strings.Repeat("\r\n", 5), long}, args)

	for cut := range len(request) + 1 {
		want, _ := slices.BinarySearch([]int{len(first), len(request)}, cut+1)
		require.Equal(t, want, CountCommands(request[:cut]), "cut at %d", cut)
	}
}

// FuzzDecoder holds any split of any bytes against the same bytes in one piece.
func FuzzDecoder(f *testing.F) {
	for stream := range wellFormed {
		f.Add(stream+stream, uint8(0), uint8(4), uint8(0))
	}
	for _, stream := range illFormed {
		f.Add(stream, uint8(2), uint8(0), uint8(1))
	}
	f.Fuzz(func(t *testing.T, stream string, first, second, mode uint8) {
		whole, split := Decoder{Pushes: PushPolicy(mode % 3)}, Decoder{Pushes: PushPolicy(mode % 3)}
		want, wantReplies, wantErr := decode(&whole, stream, 1<<20, len(stream))
		values, replies, err := decode(&split, stream, 1+int(mode/3), 1+int(first), 1+int(second))
		require.Equal(t, want, values)
		require.Equal(t, wantReplies, replies)
		require.Equal(t, wantErr, err)
		for range replies {
			_, values = Cut(values)
		}
		if err == nil && split.Between() {
			require.Empty(t, values)
		}
	})
}

func TestAnIntegerOfAnyLengthIsAppendedAsItsText(t *testing.T) {
	for digits := range 19 {
		power := int64(math.Pow10(digits))
		for _, n := range []int64{-power, power - 1, power} {
			assert.Equal(t, string(AppendArg([]byte("before"), strconv.FormatInt(n, 10))), string(AppendInt([]byte("before"), n)))
		}
	}
}
