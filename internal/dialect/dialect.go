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

// The features. Of two that can do one job, the later is the cheaper.
const (
	EvalSHA Feature = 1 << iota
	EvalSHARO
	Multi   // MULTI and EXEC around reads
	SetIfEq // SET with IFEQ and GET
	DelEx   // Redis's conditional delete, inside MULTI
	DelIfEq // Valkey's, likewise
	IncrEx

	// Transaction is MULTI itself. It has no probe here, and is never taken to be lacking.
	Transaction
)

// retestAfter is how long a feature counts as lacking. Servers get upgraded, but
// each probe of a forbidden command leaves an entry in the server's ACL LOG.
const retestAfter = 15 * time.Minute

// A Dialect is what is known of one node. The zero Dialect knows nothing.
type Dialect struct {
	mu               sync.Mutex
	offered, lacking Feature
	retestAt         time.Time // when lacking is forgotten

	scripts     map[Script]Loaded // those that the node has been sent
	scriptBytes int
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

// SetOffered records whether the node offers f. If it does not, f needs a probe.
func (d *Dialect) SetOffered(f Feature, offered bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.offered &^= f
	if offered {
		d.offered |= f
	}
}

// Refused reports whether the server's error reply to a use of f proves that nothing ran,
// and that EVAL might fare better. If the node no longer offers f, it is probed again.
func (d *Dialect) Refused(f Feature, reply string) bool {
	code := errorreply.Code(reply)
	if f&(EvalSHA|EvalSHARO) != 0 {
		if !strings.Contains(reply, "evalsha") {
			return code == "NOSCRIPT"
		}
	} else if code == "OOM" || code == "NOREPLICAS" || code == "MISCONF" || (code == "NOPERM" && aboutKey(reply)) {
		return true // A script is refused only when it comes to write, and may have other permissions.
	}
	if code != "NOPERM" && !strings.HasPrefix(reply, "ERR unknown command") && !strings.HasPrefix(reply, "ERR syntax error") {
		return false
	}
	d.SetOffered(f, false)
	return true
}

// aboutKey reports whether a NOPERM is for a key, and not for a command.
func aboutKey(reply string) bool { return strings.Contains(reply, "permissions to access") }

// A Probe is one that has been sent.
type Probe struct {
	Feature  Feature
	Commands int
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
	case DelEx: // No key holds a text that was made up just now.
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

// Learn reads the replies to a probe with next, which returns nil for one that is lost. It
// goes by the first error, or else by the last reply.
func (d *Dialect) Learn(probe Probe, next func() []resp.Value) {
	var replies []resp.Value
	for range probe.Commands {
		if reply := next(); replies == nil || replies[0].Kind != resp.Error {
			replies = reply
		}
	}
	if replies == nil {
		return
	}
	f := probe.Feature
	reply := replies[0]
	text := string(reply.Data)
	var offered bool
	switch code := errorreply.Code(text); {
	case reply.Kind != resp.Error:
		offered = reply.Kind == resp.List && f&(Multi|DelEx|DelIfEq) != 0
	case errorreply.Transient(text), code == "NOAUTH", code == "WRONGTYPE", code == "NOPERM" && aboutKey(text):
		return // This is about the key or the moment, so the next op tries again.
	case f&(EvalSHA|EvalSHARO) != 0:
		offered = code == "NOSCRIPT"
	default:
		offered = strings.HasPrefix(text, "ERR invalid expire time") // It has parsed the other options.
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if offered {
		d.offered |= f
	} else {
		d.lacking |= f
		d.retestAt = time.Now().Add(retestAfter)
	}
}
