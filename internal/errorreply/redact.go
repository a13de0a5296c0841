package errorreply

import (
	"bytes"
	"encoding/binary"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

const (
	// MaxText is the most that is kept of an error's text, and that is looked at of a secret.
	MaxText = 4 << 10

	// A text that has runLength bytes in a row in common with a secret loses them. That
	// also catches a secret that the server has cut short, or that a script has taken apart.
	runLength = 8

	// A secret shorter than this is removed only where it is a whole word.
	minInsideWord = 6

	mask = "***"
)

// fixedWords matches what servers and Lua say whatever the request was. It is never
// removed, so a redacted reply has the same [Code] and is as [Transient] as before.
// Wording that is missing here makes an error less clear, and never less safe.
var fixedWords = regexp.MustCompile(strings.Join(slices.Concat([]string{
	"(?:ERR unknown command|permissions to run the|ERR wrong number of arguments for) ['`][\\w|.]+['`]",
	`-?\b(?:ERR|WRONGPASS|NOSCRIPT|` + strings.Join(refusalCodes, "|") + `)(?: |$)`,
	`Error (?:running|compiling) script `, `@?user_script: ?\d+(?:: )?`, `Invalid argument: `, `'<eof>'`,
	`attempt to (?:index|call|compare|concatenate)(?: local| global| field)?`, `a (?:nil|boolean|number|string|table) value`,
	`a key holding the wrong kind of value`, nonLocalKey,
}, rejections, transientDetails, envoyFailures), "|"))

// quotation matches text in quotes, or the rest of the text after a quote that is never closed.
var quotation = regexp.MustCompile("(?s)\\B(?:'.*?(?:'+\\B|$)|\".*?(?:\"\\B|$)|`.*?(?:`\\B|$))")

// New turns an error reply into go-redis's own error type, which helpers such as
// redis.IsOOMError recognise. The text is redacted as by [Redact].
func New(reply string, secrets ...string) error { return Verbatim(Redact(reply, "", secrets)) }

// Verbatim is [New] for a reply that is already redacted.
func Verbatim(reply string) error {
	if strings.HasPrefix(reply, "REDIRECT ") { // go-redis knows a replica's refusal only by this code
		reply = "READONLY replica answered " + reply
	}
	return withTypeOf(redis.Nil, reply)
}

// withTypeOf converts s to a string type that cannot be named from here.
func withTypeOf[T ~string](_ T, s string) T { return T(s) }

// Scrub returns err, or an error to take its place if err is an error reply that
// holds one of the passwords. A server without HELLO or AUTH repeats them.
func Scrub(err error, passwords ...string) error {
	if reply, ok := errors.AsType[redis.Error](err); ok {
		if text := Redact(reply.Error(), "", passwords); text != reply.Error() {
			return Verbatim(text)
		}
	}
	return err
}

// Redact returns an error reply without the secrets, which are the keys, values and
// arguments of its request, in any letter case. A secret of one byte would match
// by chance, so it goes only where it is quoted.
//
// Any other quotation goes too, since it may be stored data, unless it comes from
// source, the script that was run. That is how Lua names a variable.
func Redact(reply, source string, secrets []string) string {
	if len(reply) > MaxText {
		reply = reply[:MaxText] + "..."
	}
	hidden := findSecrets(fold(nil, reply), secrets)
	if strings.ContainsAny(reply, "'\"`") {
		for _, at := range quotation.FindAllStringIndex(reply, -1) {
			start, end := at[0]+1, at[1]
			if end > start && reply[end-1] == reply[at[0]] {
				end--
			}
			if quoted := reply[start:end]; quoted != "?" && (!strings.Contains(source, quoted) || slices.Contains(secrets, quoted)) {
				fill(hidden[start:end], true)
			}
		}
	}
	if !slices.Contains(hidden, true) {
		return reply
	}
	for _, at := range fixedWords.FindAllStringIndex(reply, -1) {
		fill(hidden[at[0]:at[1]], false)
	}

	var text strings.Builder
	for i := range hidden {
		if !hidden[i] {
			text.WriteByte(reply[i])
		} else if i == 0 || !hidden[i-1] {
			text.WriteString(mask)
		}
	}
	return text.String()
}

// findSecrets reports for each byte of text, which is folded, whether it comes from a secret.
func findSecrets(text []byte, secrets []string) []bool {
	// The filter spares most of the secrets' runs a place in the map.
	var filter [1 << 12]bool
	hash := func(run uint64) uint64 { return run * 0x9e3779b97f4a7c15 >> (64 - 12) }
	for i := range len(text) - runLength + 1 {
		filter[hash(binary.LittleEndian.Uint64(text[i:]))] = true
	}

	hidden, runs := make([]bool, len(text)), map[uint64]bool{}
	var folded []byte
	for _, secret := range secrets {
		folded = fold(folded[:0], secret[:min(len(secret), MaxText)])
		if len(folded) > 1 && len(folded) < runLength {
			findShort(text, folded, hidden)
		}
		for i := range len(folded) - runLength + 1 {
			if run := binary.LittleEndian.Uint64(folded[i:]); filter[hash(run)] {
				runs[run] = true
			}
		}
	}
	for i := range len(text) - runLength + 1 {
		if runs[binary.LittleEndian.Uint64(text[i:])] {
			fill(hidden[i:i+runLength], true)
		}
	}
	return hidden
}

// findShort marks where text has secret. Servers may add zeros to a fraction.
func findShort(text, secret []byte, hidden []bool) {
	inWord := func(i int) bool { return i > 0 && i < len(text) && isWordByte(text[i-1]) && isWordByte(text[i]) }
	for start := 0; ; start++ {
		skipped := bytes.Index(text[start:], secret)
		if skipped < 0 {
			return
		}
		start += skipped
		end := start + len(secret)
		if bytes.IndexByte(secret, '.') >= 0 {
			end = len(text) - len(bytes.TrimLeft(text[end:], "0"))
		}
		if len(secret) >= minInsideWord || !inWord(start) && !inWord(end) {
			fill(hidden[start:end], true)
		}
	}
}

func isWordByte(c byte) bool { return 'a' <= c && c <= 'z' || '0' <= c && c <= '9' }

// fold appends s in lower case. Line breaks become spaces, as they do in an error reply.
func fold(to []byte, s string) []byte {
	to = append(to, s...)
	for i, c := range to {
		if 'A' <= c && c <= 'Z' {
			to[i] += 'a' - 'A'
		} else if c == '\r' || c == '\n' {
			to[i] = ' '
		}
	}
	return to
}

func fill(flags []bool, value bool) {
	for i := range flags {
		flags[i] = value
	}
}
