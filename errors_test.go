package redisbatch

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
)

func TestServerErrorsHoldNoKeyOrValue(t *testing.T) {
	for reply, want := range map[string]string{
		"ERR unknown command 'unlink', with args beginning with: 'secret' ":  "ERR unknown command 'unlink' ...",
		"ERR unknown command `unlink`, with args beginning with: `secret`, ": "ERR unknown command `unlink` ...",
		"NOPERM User app has no permissions to run the 'eval' command":       "NOPERM User app has no permissions to run the 'eval' ...",
		"NOPERM User app has no permissions to access the 'secret' key":      "NOPERM User app has no permissions to access the ...",
		"NOPERM no access to 'run the 'secret'' key":                         "NOPERM no access to ...",
		"READONLY You can't write against a read only replica.":              "READONLY You can't write against a read only replica.",
	} {
		assert.EqualError(t, serverError(reply), want)
	}
}

func TestRetryable(t *testing.T) {
	onNode := func(err error) error { return &NodeError{"node:1", err} }
	refused := &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
	for _, err := range []error{
		context.DeadlineExceeded, onNode(context.Canceled), onNode(io.EOF), refused, onNode(redis.ErrPoolTimeout), onNode(ErrMoved),
		errUnserved, onNode(serverError("LOADING Redis is loading")), onNode(serverError("CLUSTERDOWN Hash slot not served")),
		onNode(serverError("ERR max number of clients reached")),
		onNode(serverError("ERR Error running script (call to f_1): @user_script:1: -OOM command not allowed")),
		&BatchError{causes: []error{onNode(serverError("NOPERM no")), onNode(io.EOF)}},
		errors.Join(onNode(serverError("NOPERM no")), onNode(io.EOF)),
	} {
		assert.True(t, Retryable(err), err)
	}
	for _, err := range []error{
		nil, errors.New("other"), errNegativeTTL, onNode(serverError("NOPERM no")), onNode(serverError("WRONGPASS no")),
		onNode(serverError("ERR unknown command")), onNode(redis.ErrClosed), onNode(errClusterNode),
		onNode(&tls.CertificateVerificationError{Err: errors.New("expired")}),
		&BatchError{causes: []error{errNegativeTTL, onNode(serverError("NOPERM no"))}},
	} {
		assert.False(t, Retryable(err), err)
	}
}

func TestABatchErrorKeepsOneCauseOfEachKind(t *testing.T) {
	var set causeSet
	for n := range 100 {
		addr := fmt.Sprint("node:", n)
		set.add(&NodeError{addr, &net.OpError{Op: "dial", Addr: &net.TCPAddr{Port: n}, Err: syscall.ECONNREFUSED}})
		set.add(&NodeError{addr, serverError(fmt.Sprint("TRYAGAIN ", n))})
	}
	set.add(errZeroOp)
	err := &BatchError{Total: 300, Failed: 200, Unknown: 1, causes: set.causes}
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.ErrorIs(t, err, ErrInvalid)
	assert.EqualError(t, err, "redisbatch: of 300 items, 200 failed and 1 unknown: "+
		"node node:0: dial :0: connection refused; node node:0: TRYAGAIN 0; invalid item: the zero Op")

	for n := range 100 {
		set.add(fmt.Errorf("kind %d", n))
	}
	assert.Len(t, set.causes, maxCauses)
}
