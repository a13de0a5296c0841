package dialect

import (
	"crypto/sha1" //nolint:gosec // Redis names scripts by it
	"encoding/hex"
	"strings"
)

// maxScriptBytes bounds the scripts that are remembered for one node.
const maxScriptBytes = 1 << 20

// A Script is Lua as a node knows it.
type Script struct {
	Source string
	Text   string // for EVAL
	Digest string // of Text, for EVALSHA
}

// Script returns the Script of source, which is the user's own if foreign is set. If sent
// is false, the caller must use EVAL this time. The node may have lost a script that it
// was sent, and then answers NOSCRIPT.
func (d *Dialect) Script(source string, foreign bool) (s Script, sent bool) {
	d.mu.Lock()
	s, sent = d.scripts[source]
	d.mu.Unlock()
	if sent {
		return s, true
	}
	if s.Source, s.Text = source, source; foreign {
		s.Text = guard(source)
	}
	sum := sha1.Sum([]byte(s.Text)) //nolint:gosec // see above
	s.Digest = hex.EncodeToString(sum[:])

	if size := len(s.Source) + len(s.Text); size <= maxScriptBytes {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.scripts == nil || d.scriptBytes+size > maxScriptBytes {
			d.scripts, d.scriptBytes = map[string]Script{}, 0
		}
		d.scripts[source] = s
		d.scriptBytes += size
	}
	return s, false
}

// guard returns source with a check around it, on the same line numbers. A script can
// write and then return the very text of NOSCRIPT, and would be sent again for it.
// The check marks such an error, so that isNoScript can tell the two apart.
func guard(source string) string {
	var shebang string
	if strings.HasPrefix(source, "#!") {
		shebang, source, _ = strings.Cut(source, "\n")
		shebang += "\n"
	}
	parameters := "()"
	if strings.Contains(source, "...") { // Lua makes a table at each call of a function that takes these and ignores them.
		parameters = "(...)"
	}
	return shebang + "local _=(function" + parameters + " " + source + "\nend)() if type(_)=='table' and type(_.err)=='string' and " +
		"_.err:find('NOSCRIPT') then return {err='ERR the script returned: '.._.err} end return _"
}

// isNoScript reports whether reply, to the EVALSHA of a guarded script, proves that the
// node does not have the script.
func isNoScript(reply string) bool {
	return reply == "NOSCRIPT No matching script. Please use EVAL." || reply == "NOSCRIPT No matching script."
}
