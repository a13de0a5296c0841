package dialect

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
)

func TestWhatAProbeTeaches(t *testing.T) {
	for reply, want := range map[string]string{
		"ERR invalid expire time in 'increx' command":                    "offered",
		"ERR unknown command 'increx'":                                   "lacking",
		"NOPERM User app has no permissions to run the 'increx' command": "lacking",
		"NOPERM No permissions to access a key":                          "untested",
		"MOVED 1 10.0.0.1:7000":                                          "untested",
		"OOM command not allowed":                                        "untested",
	} {
		bubble.Test(t, func(t *testing.T) {
			var d Dialect
			d.Learn(Probe{IncrEx, 1}, func() []resp.Value { return []resp.Value{{Kind: resp.Error, Data: []byte(reply)}} })
			offered, untested := d.Known()
			assert.Equal(t, want == "offered", offered == IncrEx, reply)
			assert.Equal(t, want == "untested", untested&IncrEx != 0, reply)

			time.Sleep(retestAfter + time.Second)
			_, untested = d.Known()
			assert.Equal(t, want != "offered", untested&IncrEx != 0, "the server may have been upgraded since %s", reply)
		})
	}
}

func TestScriptsAreRememberedWithinABound(t *testing.T) {
	var d Dialect
	for i := range 100 {
		script := Script{Source: fmt.Sprint("return ", i, strings.Repeat(" ", 1<<14))}
		text := func(s Script) string { return s.Source }
		first, sent := d.Load(script, text)
		assert.False(t, sent)
		again, sent := d.Load(script, text)
		assert.True(t, sent)
		assert.Equal(t, first, again)
	}
	assert.LessOrEqual(t, len(d.scripts), maxScriptBytes>>15)
}
