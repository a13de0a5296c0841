package dialect

import (
	"crypto/sha1" //nolint:gosec // Redis names scripts by it
	"encoding/hex"
)

// maxScriptBytes bounds the scripts that are remembered for one node.
const maxScriptBytes = 1 << 20

// A Script names some Lua and the form in which it is sent.
type Script struct {
	Source    string
	Wrapped   bool // it is a user's
	OnReplica bool
}

// Loaded is a [Script] as a node knows it.
type Loaded struct {
	Text   string // for EVAL
	Digest string // of Text, for EVALSHA
}

// Load returns s as text makes it. If sent is false, the caller must use EVAL this time.
// The node may have lost a script that it was sent, and then answers NOSCRIPT.
func (d *Dialect) Load(s Script, text func(Script) string) (loaded Loaded, sent bool) {
	d.mu.Lock()
	loaded, sent = d.scripts[s]
	d.mu.Unlock()
	if sent {
		return loaded, true
	}
	loaded.Text = text(s)
	sum := sha1.Sum([]byte(loaded.Text)) //nolint:gosec // see above
	loaded.Digest = hex.EncodeToString(sum[:])

	if size := len(s.Source) + len(loaded.Text); size <= maxScriptBytes {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.scripts == nil || d.scriptBytes+size > maxScriptBytes {
			d.scripts = map[Script]Loaded{}
			d.scriptBytes = 0
		}
		d.scripts[s] = loaded
		d.scriptBytes += size
	}
	return loaded, false
}
