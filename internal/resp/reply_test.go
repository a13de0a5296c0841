package resp_test

import (
	"bufio"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/resp"
)

func TestReadGivesOneReplyAtATimeHoweverTheBytesArrive(t *testing.T) {
	long := strings.Repeat("x", 100)
	stream := "%2\r\n+role\r\n+master\r\n+id\r\n:7\r\n-ERR no\r\n$100\r\n" + long + "\r\n"
	for end, want := range map[string]error{"": io.EOF, "*2\r\n+cut\r\n": io.EOF, "?\r\n": resp.ErrProtocol} {
		for _, deliver := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
			var decoder resp.Decoder
			reader := bufio.NewReaderSize(deliver(strings.NewReader(stream+end)), 64)
			var replies [3][]resp.Value
			var err error
			for i := range replies {
				replies[i], err = decoder.Read(reader)
				require.NoError(t, err)
			}
			_, err = decoder.Read(reader)
			assert.ErrorIs(t, err, want)
			assert.Equal(t, map[string]string{"role": "master", "id": "7"}, resp.Fields(replies[0]))
			assert.Equal(t, "ERR no", resp.ErrorText(replies[1]))
			assert.Equal(t, long, resp.Text(replies[2]))
			assert.Empty(t, resp.ErrorText(replies[2]))
			assert.Empty(t, resp.Fields(replies[2]))
		}
	}
}
