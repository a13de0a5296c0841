// Package dialect learns which optional commands a node has and lets the user run.
//
// Version numbers mislead, and say nothing of permissions. So each feature has a
// probe: commands that change nothing, and that only such a node answers in a
// certain way. A probe travels behind an op that could have used the feature, on that
// op's key, so it costs no round trip and no op depends on its outcome.
package dialect

import (
	"crypto/rand"
	"strings"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A Feature is a command, or a form of one, that a node may lack or forbid. Several
// can be joined with |.
type Feature uint8

// The features.
const (
	EvalSHA   Feature = 1 << iota
	EvalSHARO         // Redis 7.0
	Multi             // MULTI and EXEC around reads
	SetIfEq           // Redis 8.4, Valkey 8.1
	DelEx             // Redis 8.4; inside MULTI
	DelIfEq           // Valkey 9.0; inside MULTI
	IncrEx            // Redis 8.8
)

// retestAfter is how long a feature counts as lacking. Servers get upgraded, but
// each probe of a forbidden command leaves an entry in the server's ACL LOG.
const retestAfter = 15 * time.Minute

// A Dialect is what is known of one node. The zero Dialect knows nothing.
type Dialect struct {
	mu               sync.Mutex
	offered, lacking Feature
	retestAt         time.Time // when lacking is forgotten

	digests     map[string]string // by source, for the scripts that the node has been sent
	sourceBytes int               // of the keys of digests
}

// Known returns the features that the node offers, and those that need a probe.
func (d *Dialect) Known() (offered, untested Feature) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.lacking != 0 && time.Now().After(d.retestAt) {
		d.lacking = 0
	}
	return d.offered, ^(d.offered | d.lacking)
}

// Forget has f, which the node has refused, probed again before it is used.
func (d *Dialect) Forget(f Feature) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.offered &^= f
}

// AppendProbe appends the probe of f for key, and returns how many commands it has.
func AppendProbe(request []byte, f Feature, key string) (_ []byte, commands int) {
	const noScript = "0000000000000000000000000000000000000000"
	var probe [][]string
	switch f {
	case EvalSHA:
		probe = [][]string{{"evalsha", noScript, "1", key}}
	case EvalSHARO:
		probe = [][]string{{"evalsha_ro", noScript, "1", key}}
	case Multi:
		probe = [][]string{{"multi"}, {"mget", key}, {"pttl", key}, {"exec"}}
	case SetIfEq:
		probe = [][]string{{"set", key, "", "ifeq", rand.Text(), "get", "px", "0"}}
	case DelEx: // no key holds a text that was made up just now
		probe = [][]string{{"multi"}, {"exists", key}, {"delex", key, "ifeq", rand.Text()}, {"exec"}}
	case DelIfEq:
		probe = [][]string{{"multi"}, {"exists", key}, {"delifeq", key, rand.Text()}, {"exec"}}
	case IncrEx:
		probe = [][]string{{"increx", key, "byint", "0", "px", "0", "enx"}}
	}
	for _, command := range probe {
		request = resp.AppendCommand(request, command...)
	}
	return request, len(probe)
}

// Learn takes the reply to the probe of f: its first error, or else its last reply.
func (d *Dialect) Learn(f Feature, reply resp.Value) {
	text := string(reply.Data)
	var offered bool
	switch code := errorreply.Code(text); {
	case reply.Kind != resp.Error:
		offered = reply.Kind == resp.List && f&(Multi|DelEx|DelIfEq) != 0
	case errorreply.Transient(text), code == "NOAUTH", code == "WRONGTYPE", code == "NOPERM" && strings.Contains(text, " key"):
		return // this is about the key or the moment, so the next op tries again
	case f&(EvalSHA|EvalSHARO) != 0:
		offered = code == "NOSCRIPT"
	default:
		offered = strings.HasPrefix(text, "ERR invalid expire time") // it has parsed the other options
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if offered {
		d.offered |= f
	} else {
		d.lacking, d.retestAt = d.lacking|f, time.Now().Add(retestAfter)
	}
}
