package dialect

import (
	"crypto/sha1" //nolint:gosec // Redis names scripts by it
	"encoding/hex"
	"strings"
)

// maxSourceBytes bounds the scripts that are remembered for one node.
const maxSourceBytes = 1 << 20

// Digest returns the SHA-1 of [Guard](source), for EVALSHA. If sent is false, the
// caller must send the script with EVAL this time. The node may have lost a script
// that it was sent, and then answers NOSCRIPT.
func (d *Dialect) Digest(source string) (digest string, sent bool) {
	d.mu.Lock()
	digest, sent = d.digests[source]
	d.mu.Unlock()
	if sent || len(source) > maxSourceBytes {
		return digest, sent
	}
	sum := sha1.Sum([]byte(Guard(source))) //nolint:gosec // see above
	digest = hex.EncodeToString(sum[:])

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.digests == nil || d.sourceBytes > maxSourceBytes {
		d.digests, d.sourceBytes = map[string]string{}, 0
	}
	d.digests[source] = digest
	d.sourceBytes += len(source) + len(digest)
	return digest, false
}

// Guard returns source with a check around it, on the same line numbers. A script can
// write and then return the very text of NOSCRIPT, and would be sent again for it.
// The check marks such an error, so that [NoScript] can tell the two apart.
func Guard(source string) string {
	var shebang string
	if strings.HasPrefix(source, "#!") {
		shebang, source, _ = strings.Cut(source, "\n")
		shebang += "\n"
	}
	return shebang + "local _=(function() " + source + "\nend)() if type(_)=='table' and type(_.err)=='string' and " +
		"_.err:find('NOSCRIPT') then return {err='ERR the script returned: '.._.err} end return _"
}

// NoScript reports whether reply, to the EVALSHA of a guarded script, proves that the
// node does not have the script.
func NoScript(reply string) bool {
	return reply == "NOSCRIPT No matching script. Please use EVAL." || reply == "NOSCRIPT No matching script."
}
