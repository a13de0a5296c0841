package redisbatch_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestNewSaysWhatIsWrong(t *testing.T) {
	plain, cluster := redis.NewClient(&redis.Options{}), redis.NewClusterClient(&redis.ClusterOptions{})
	ring := redis.NewRing(&redis.RingOptions{})
	t.Cleanup(func() { _ = errors.Join(plain.Close(), cluster.Close(), ring.Close()) })
	type wrapped struct{ *redis.Client }
	for _, c := range []struct {
		rdb  redis.UniversalClient
		opts redisbatch.Options
		want string
	}{
		{nil, redisbatch.Options{}, "is nil"},
		{(*redis.Client)(nil), redisbatch.Options{}, "is nil"},
		{(*redis.ClusterClient)(nil), redisbatch.Options{}, "is nil"},
		{ring, redisbatch.Options{}, "Ring"},
		{wrapped{plain}, redisbatch.Options{}, "pass a *redis.ClusterClient"},
		{plain, redisbatch.Options{MaxAttempts: -1}, "MaxAttempts"},
		{plain, redisbatch.Options{MaxAttempts: 101}, "MaxAttempts"},
		{plain, redisbatch.Options{RetryBackoff: -1}, "RetryBackoff"},
		{plain, redisbatch.Options{MaxParallelism: -1}, "MaxParallelism"},
		{plain, redisbatch.Options{MaxKeysPerPipeline: -1}, "MaxKeysPerPipeline"},
		{plain, redisbatch.Options{MaxBytesPerPipeline: -1}, "MaxBytesPerPipeline"},
		{plain, redisbatch.Options{ReadFromReplicas: true}, "ReadOnly"},
		{cluster, redisbatch.Options{ReadFromReplicas: true}, "ReadOnly"},
		{cluster, redisbatch.Options{Zone: "a"}, "ReadFromReplicas"},
	} {
		_, err := redisbatch.New(c.rdb, &c.opts)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestOpenSaysWhatIsWrong(t *testing.T) {
	valid := &redis.ClusterOptions{Addrs: []string{"node.invalid:1"}}
	for _, c := range []struct {
		cluster *redis.ClusterOptions
		opts    redisbatch.Options
		want    string
	}{
		{nil, redisbatch.Options{}, "nil"},
		{&redis.ClusterOptions{}, redisbatch.Options{}, "Addrs"},
		{&redis.ClusterOptions{Addrs: []string{""}}, redisbatch.Options{}, "address 1 is empty"},
		{valid, redisbatch.Options{MaxAttempts: -1}, "MaxAttempts"},
		{valid, redisbatch.Options{ReadFromReplicas: true}, "ReadOnly"},
		{valid, redisbatch.Options{Zone: "a"}, "ReadFromReplicas"},
	} {
		_, err := redisbatch.Open(c.cluster, &c.opts)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestAnOpKnowsItsKeyAndName(t *testing.T) {
	for name, op := range map[string]redisbatch.Op{
		"Get": redisbatch.Get("k"), "GetWithTTL": redisbatch.GetWithTTL("k"), "Exists": redisbatch.Exists("k"), "GetAndExpire": redisbatch.GetAndExpire("k", 1),
		"Put": redisbatch.Put("k", nil, 0), "PutIfAbsent": redisbatch.PutIfAbsent("k", nil, 0), "PutIfPresent": redisbatch.PutIfPresent("k", nil, 0),
		"PutIfEqual": redisbatch.PutIfEqual("k", nil, nil, 0), "Delete": redisbatch.Delete("k"), "DeleteIfEqual": redisbatch.DeleteIfEqual("k", nil),
		"Expire": redisbatch.Expire("k", 1), "Increment": redisbatch.Increment("k", 1, 0), "Script": redisbatch.Script("return 1", "k"),
		"Atomic": redisbatch.Atomic(redisbatch.Get("k")), "HMGET": redisbatch.Command("hmget", "k", "a"), "MEMORY USAGE": redisbatch.Command("Memory usage", "k"),
		"BLPOP": redisbatch.Command("blpop", "k", 0),
	} {
		assert.Equal(t, [2]string{name, "k"}, [2]string{op.Name(), op.Key()})
	}
}

func TestTheZeroReplyIsNil(t *testing.T) {
	var result redisbatch.Result
	assert.Nil(t, result.Reply.Bytes())
	assert.Nil(t, result.Reply.List())
	assert.Nil(t, result.Parts())
}

func TestStatusString(t *testing.T) {
	for status, want := range map[redisbatch.Status]string{
		redisbatch.Unknown: "Unknown", redisbatch.OK: "OK", redisbatch.NotFound: "NotFound", redisbatch.Conflict: "Conflict", redisbatch.Failed: "Failed", 9: "Status(9)",
	} {
		assert.Equal(t, want, status.String())
	}
}

func TestAStatusDecodesFromItsNameAndFromItsNumber(t *testing.T) {
	all := []redisbatch.Status{redisbatch.Unknown, redisbatch.OK, redisbatch.NotFound, redisbatch.Conflict, redisbatch.Failed}
	// A slice of bytes without methods is base64, and so was a []Status in the release 18e55d5.
	for _, stored := range []string{`["Unknown","OK","NotFound","Conflict","Failed"]`, `[0,1,2,3,4]`, `"AAECAwQ="`} {
		var got []redisbatch.Status
		assert.NoError(t, json.Unmarshal([]byte(stored), &got), stored)
		assert.Equal(t, all, got, stored)
	}

	var counts map[redisbatch.Status]int
	assert.NoError(t, json.Unmarshal([]byte(`{"OK":7,"4":8}`), &counts))
	assert.Equal(t, map[redisbatch.Status]int{redisbatch.OK: 7, redisbatch.Failed: 8}, counts)

	status := redisbatch.Conflict
	assert.NoError(t, json.Unmarshal([]byte(`null`), &status))
	for _, bad := range []string{`"Fine"`, `""`, `5`, `-1`, `true`} {
		assert.ErrorContains(t, json.Unmarshal([]byte(bad), &status), "is not a Status", bad)
	}
	assert.Equal(t, redisbatch.Conflict, status)
}

// errorReply is a redis.Error.
type errorReply string

func (e errorReply) Error() string { return string(e) }
func (errorReply) RedisError()     {}

func TestRetryable(t *testing.T) {
	onNode := func(err error) error { return &redisbatch.NodeError{Addr: "node:1", Err: err} }
	refused := &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
	for _, err := range []error{
		context.DeadlineExceeded, onNode(context.Canceled), onNode(io.EOF), refused, onNode(redis.ErrPoolTimeout), onNode(redisbatch.ErrMoved),
		redisbatch.ErrShed, onNode(redisbatch.ErrShed), redisbatch.ErrSkipped, onNode(redisbatch.ErrSkipped),
		onNode(errorReply("LOADING Redis is loading")), onNode(errorReply("CLUSTERDOWN Hash slot not served")),
		onNode(errorReply("ERR max number of clients reached")),
		onNode(errorReply("ERR Error running script (call to f_1): @user_script:1: -OOM command not allowed")),
		errors.Join(onNode(errorReply("NOPERM no")), onNode(io.EOF)),
	} {
		assert.True(t, redisbatch.Retryable(err), err)
	}
	for _, err := range []error{
		nil, errors.New("other"), redisbatch.ErrInvalid, onNode(errorReply("NOPERM no")), onNode(errorReply("WRONGPASS no")),
		onNode(errorReply("ERR unknown command")), onNode(redis.ErrClosed),
		onNode(&tls.CertificateVerificationError{Err: errors.New("expired")}),
	} {
		assert.False(t, redisbatch.Retryable(err), err)
	}
}
