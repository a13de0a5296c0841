package errorreply

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWhatRepliesProve(t *testing.T) {
	for _, c := range []struct {
		reply               string
		code                string
		transient, noEffect bool
	}{
		{"MOVED 1 10.0.0.1:7000", "MOVED", true, true},
		{"REDIRECT 10.0.0.1:7000", "READONLY", true, true},
		{"TRYAGAIN Multiple keys request during rehashing of slot", "TRYAGAIN", true, true},
		{"TRYAGAIN the lock is held", "TRYAGAIN", true, true},
		{"CROSSSLOT Keys in request don't hash to the same slot", "CROSSSLOT", false, true},
		{"MOVED elsewhere", "MOVED", true, true},
		{"LOADING Redis is loading the dataset in memory", "LOADING", true, true},
		{"BUSY the lock is held", "BUSY", true, true},
		{"NOPERM User app has no permissions to run the 'eval' command", "NOPERM", false, true},
		{"OOM command not allowed script: 1f, on @user_script:1.", "OOM", true, true},
		{"ERR Error running script (call to f_1): @user_script:1: @user_script: 1: -OOM command not allowed", "OOM", true, true},
		{"ERR Error compiling script (new function): user_script:1: '=' expected", "ERR", false, true},
		{"ERR Error compiling script (new function): :1: WRONGTYPE Operation stack traceback: x", "WRONGTYPE", false, true},
		{"ERR ACL failure in script: User app has no permissions to run the 'set' command", "ERR", false, false},
		{"ERR Script attempted to access a non local key in a cluster node script: 1f", "ERR", true, true},
		{"ERR Invalid argument: WRONGTYPE Operation against a key", "WRONGTYPE", false, true},
		{"ERR value is not an integer or out of range", "ERR", false, true},
		{"ERR max number of clients reached", "ERR", true, true},
		{"ERR Connection timed out", "ERR", true, false},
		{"upstream failure", "upstream", true, false},
		{"ERR something new", "ERR", false, false},
		{"", "", false, false},
	} {
		assert.Equal(t, c.code, Code(c.reply), c.reply)
		assert.Equal(t, [2]bool{c.transient, c.noEffect}, [2]bool{Transient(c.reply), Parse(c.reply).NoEffect()}, c.reply)
		assert.Equal(t, Reply{Text: c.reply, ByScript: true}, Parse(ScriptMark+" "+c.reply))
		assert.False(t, Parse(ScriptMark+" "+c.reply).NoEffect(), c.reply)

		redacted := New(c.reply).Error()
		assert.Equal(t, c.transient, Transient(redacted), redacted)
		if !strings.Contains(c.reply, "stack traceback") { // miniredis's wrapping is not kept
			assert.Equal(t, c.code, Code(redacted), redacted)
		}
	}
}
