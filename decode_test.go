package redisbatch

import (
	"bufio"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// chunkExpecting returns a chunk with a command of each shape. Those that can
// carry several items carry two.
func chunkExpecting(shapes ...replyShape) *chunk {
	k := new(Client).acquireChunk()
	k.node = new(node)
	for _, shape := range shapes {
		k.words = append(k.words, "name")
		switch shape {
		case shapeIgnored:
		case shapeValues:
			k.items = append(k.items, 0, 0)
		default:
			k.items = append(k.items, 0)
		}
		k.endCommand(shape)
	}
	k.bind(k)
	return k
}

func TestOnlyRepliesThatArrivedWholeCount(t *testing.T) {
	long := strings.Repeat("x", maxSlabValue+1)
	stream := "+OK\r\n" + "$2\r\n\r\n\r\n" + "*2\r\n$-1\r\n$513\r\n" + long + "\r\n" + "*2\r\n:1500\r\n$0\r\n\r\n" + "_\r\n" + ":-1\r\n" + "-OOM full\r\n"
	want := []Result{
		{Status: OK, Value: []byte("\r\n")}, {Status: NotFound}, {Status: OK, Value: []byte(long)},
		{Status: OK, Value: []byte{}, TTL: 1500 * time.Millisecond}, {Status: Conflict}, {Status: Conflict},
		{Status: Failed, Err: serverError("OOM full")},
	}
	var ends []int // of each item's reply
	for _, next := range []string{"*2\r\n$-1", "$513", "*2\r\n:", "_", ":-1", "-OOM"} {
		ends = append(ends, strings.Index(stream, next))
	}
	ends = append(ends, len(stream))
	for _, buffer := range []int{16, 4096} {
		for cut := range len(stream) + 1 {
			k := chunkExpecting(shapeIgnored, shapeValue, shapeValues, shapeTTLAndValue, shapeStatusOrTaken, shapeNumber, shapeStatus)
			err := decodeAll(k, bufio.NewReaderSize(iotest.OneByteReader(strings.NewReader(stream[:cut])), buffer))
			require.Equal(t, cut < len(stream), err != nil)
			arrived, _ := slices.BinarySearch(ends, cut+1)
			require.Equal(t, want[:arrived], k.replies, "cut at %d", cut)
		}
	}
}

func decodeAll(k *chunk, r *bufio.Reader) (err error) {
	for i := 0; i < len(k.commands) && err == nil; i++ {
		err = k.decoder.finishReply(r)
	}
	return err
}

func TestAReplyThatDoesNotFitIsNoAnswer(t *testing.T) {
	for shape, streams := range map[replyShape][]string{
		shapeValue:       {"+OK\r\n", ":1\r\n", "*1\r\n", "$x\r\n", "$-2\r\n", "$\r\n", "\n", "%1\r\n"},
		shapeValues:      {"*3\r\n", "_\r\n", "$1\r\nx\r\n", "*2\r\n-ERR x\r\n", "*2\r\n*2\r\n"},
		shapeStatus:      {"+QUEUED\r\n", ":1\r\n"},
		shapeNumber:      {":2\r\n", "_\r\n", "+OK\r\n"},
		shapeTTLAndValue: {"*1\r\n", "*2\r\n:5\r\n_\r\n"},
		shapeIgnored:     {"_\r\n"},
	} {
		for _, stream := range streams {
			k := chunkExpecting(shape)
			err := decodeAll(k, bufio.NewReader(strings.NewReader(stream)))
			assert.ErrorIs(t, err, errUnexpectedReply, "%q", stream)
			assert.Empty(t, k.replies, "%q", stream)
		}
	}
}
