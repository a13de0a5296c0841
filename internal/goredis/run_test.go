package goredis

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A copier stands for a go-redis that copies replies to a run in its own way.
type copier func(r *run) error

func (copier) DropIdle() {}

func (copyReplies copier) Send(p *lane.Pipeline) (lane.Outcome, error) {
	r := newRun(p, "node:1")
	defer r.end()
	r.release(&command{})
	return r.outcome(copyReplies(r))
}

func exchange(copyReplies copier) (values []string, outcome lane.Outcome) {
	c := &lane.Chunk{Request: resp.AppendCommand(resp.AppendCommand(nil, "mget"), "get"), Commands: 2}
	lane.NewNode(lane.Transport{Sender: copyReplies}, &lane.Config{}, func() {}).Exchange(context.Background(), c)
	for _, v := range c.Values {
		values = append(values, string(v.Data))
	}
	return values, c.Outcome
}

func TestNewGetsTheSameAnswersHoweverRepliesAreCopied(t *testing.T) {
	long := strings.Repeat("-READONLY \r\n", 10_000)
	stream := "*2\r\n$3\r\none\r\n$120000\r\n" + long + "\r\n$5\r\nthree\r\n"
	for name, copyReplies := range map[string]func(r *run) (int64, error){
		"whole":    func(r *run) (int64, error) { return io.Copy(r, strings.NewReader(stream)) },
		"ReadFrom": func(r *run) (int64, error) { return r.ReadFrom(iotest.HalfReader(strings.NewReader(stream))) },
		"Write, by bytes": func(r *run) (int64, error) {
			return io.Copy(struct{ io.Writer }{r}, iotest.OneByteReader(strings.NewReader(stream)))
		},
	} {
		values, outcome := exchange(func(r *run) error {
			_, err := copyReplies(r)
			return errors.Join(err, r.raw.Err())
		})
		require.Equal(t, lane.Answered, outcome, name)
		assert.Equal(t, []string{"", "one", long, "three"}, values, name)
	}
}

func TestNewBelievesNothingThatIsDrainedAfterAnError(t *testing.T) {
	for first, err := range map[string]error{"$1\r\nno CRLF": nil, ">1\r\n+push\r\n": nil, "$9\r\ncut": io.EOF} {
		values, outcome := exchange(func(r *run) error {
			_, _ = r.Write([]byte(first))
			r.endReply(err)
			for range 2 {
				_, _ = r.Write([]byte("$5\r\nother\r\n"))
				r.endReply(nil)
			}
			assert.Error(t, r.raw.Err(), "go-redis must drop the connection")
			return nil
		})
		assert.Equal(t, lane.Broken, outcome)
		assert.Empty(t, values)
	}
}

func TestOnlyWhatCannotHaveReachedAConnectionIsUnsent(t *testing.T) {
	for _, c := range []struct {
		err      error
		released bool
		outcome  lane.Outcome
		unsent   bool
	}{
		{&net.OpError{Op: "dial", Err: io.EOF}, true, lane.Down, true},
		{errorreply.New("WRONGPASS no"), true, lane.Down, true},
		{redis.ErrPoolTimeout, true, lane.Broken, true},
		{errors.New("limited"), false, lane.Broken, true},
		{errors.New("limited"), true, lane.Broken, false},
		{os.ErrDeadlineExceeded, true, lane.Down, false},
		{io.EOF, true, lane.Recalled, false},
		{io.EOF, false, lane.Down, true},
		{redis.ErrClosed, false, lane.Broken, true},
	} {
		outcome, unsent := classify(c.err, c.released, false)
		assert.Equal(t, c.outcome, outcome, c.err)
		assert.Equal(t, c.unsent, unsent, c.err)
	}
}
