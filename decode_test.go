package redisbatch

import (
	"slices"
	"strings"
	"testing"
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
	k.bind()
	return k
}

func TestRepliesDecodeWhereverTheyAreCut(t *testing.T) {
	long := strings.Repeat("x", maxSlabValue+1)
	stream := "+OK\r\n" + "$2\r\n\r\n\r\n" + "*2\r\n$-1\r\n$513\r\n" + long + "\r\n" + "*2\r\n:1500\r\n$0\r\n\r\n" + "_\r\n" + ":-1\r\n" + "-OOM full\r\n"
	want := []Result{
		{Status: OK, Value: []byte("\r\n")}, {Status: NotFound}, {Status: OK, Value: []byte(long)},
		{Status: OK, Value: []byte{}, TTL: 1500 * time.Millisecond}, {Status: Conflict}, {Status: Conflict},
		{Status: Failed, Err: serverError("OOM full")},
	}
	for size := 1; size <= len(stream); size++ {
		k := chunkExpecting(shapeIgnored, shapeValue, shapeValues, shapeTTLAndValue, shapeStatusOrTaken, shapeNumber, shapeStatus)
		for piece := range slices.Chunk([]byte(stream), size) {
			require.Less(t, len(k.replies), len(want), "a reply counted before its last byte")
			_, err := k.decoder.Write(piece)
			require.NoError(t, err)
		}
		require.Equal(t, want, k.replies)
	}
}

func TestAReplyThatDoesNotFitIsNoAnswer(t *testing.T) {
	for shape, streams := range map[replyShape][]string{
		shapeValue:       {"+OK\r\n", ":1\r\n", "*1\r\n", "$x\r\n", "$-2\r\n", "$\r\n", "\n", "%1\r\n"},
		shapeValues:      {"*3\r\n", "_\r\n", "$1\r\nx\r\n", "*2\r\n-ERR x\r\n", "*2\r\n*2\r\n"},
		shapeStatus:      {"+QUEUED\r\n", ":1\r\n"},
		shapeNumber:      {":2\r\n", "_\r\n", "+OK\r\n"},
		shapeTTLAndValue: {"*1\r\n", "*2\r\n:5\r\n_\r\n"},
		shapeIgnored:     {"+OK\r\n+OK\r\n"},
	} {
		for _, stream := range streams {
			k := chunkExpecting(shape)
			_, err := k.decoder.Write([]byte(stream))
			assert.ErrorIs(t, err, errUnexpectedReply, "%q", stream)
			assert.Empty(t, k.replies, "%q", stream)
		}
	}
}
