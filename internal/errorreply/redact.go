package errorreply

import (
	"errors"
	"regexp"
	"strings"
	"unicode"

	"github.com/redis/go-redis/v9"
)

const (
	maxText = 1 << 10 // that is kept of an error
	mask    = "***"
	quotes  = "'\"`"

	// maxPunctuation is the longest run of it that servers put between two words.
	maxPunctuation = 4
)

// New turns a server's error reply into go-redis's own error type, which helpers such as
// redis.IsOOMError recognise. The text is redacted as by [Reply.Redact].
func New(reply string) error { return Verbatim(Reply{Text: reply}.Redact("")) }

// Verbatim is [New] for a reply that is already redacted.
func Verbatim(reply string) error {
	if strings.HasPrefix(reply, "REDIRECT ") { // go-redis knows a replica's refusal only by this code.
		reply = "READONLY replica answered " + reply
	}
	return withTypeOf(redis.Nil, reply)
}

// withTypeOf converts s to a string type that cannot be named from here.
func withTypeOf[T ~string](_ T, s string) T { return T(s) }

// Scrub returns err, or a redacted error to take its place if err is an error reply with words
// that may be secret. A server without HELLO or AUTH repeats the password.
func Scrub(err error) error {
	if reply, ok := errors.AsType[redis.Error](err); ok {
		if text := (Reply{Text: reply.Error()}).Redact(""); text != reply.Error() {
			return Verbatim(text)
		}
	}
	return err
}

var redirect = regexp.MustCompile(`^(?:MOVED \d+|ASK \d+|REDIRECT) \S*:\d+$`)

// IsRedirect reports whether reply is a MOVED or an ASK.
func IsRedirect(reply string) bool { return Code(reply) == "MOVED" || Code(reply) == "ASK" }

// Redact returns the text of r with only the words that are known to be no secret, and a
// mask for each run of others. It never looks at a request's data, so it also hides what a
// script has read, and costs the same whatever was sent. The known words are:
//
//   - those of source, the script that was run;
//   - outside quotes, those that servers and Lua use, and the number of a line or an argument;
//   - in a server's own reply, its code, the name of a command or a user, and a redirect's address.
func (r Reply) Redact(source string) string {
	if !r.ByScript && redirect.MatchString(r.Text) {
		return r.Text
	}
	var text strings.Builder
	var previous string
	var quoted, name, masking bool
	rest := r.Text[:min(len(r.Text), maxText)]
	for rest != "" {
		first := text.Len() == 0
		gap := leading(&rest, false)
		if gap != "'" && strings.ContainsAny(gap, quotes) { // A lone one is an apostrophe.
			toggles := (strings.Count(gap, "'")+strings.Count(gap, `"`)+strings.Count(gap, "`"))%2 == 1
			quoted = quoted != toggles
			_, after, _ := strings.Cut(rest, gap[len(gap)-1:])
			name = !r.ByScript && quoted && toggles && (previous == "command" || strings.HasPrefix(after, " command"))
		}
		word := leading(&rest, true)
		isCode := first && gap == "" && (rest == "" || rest[0] == ' ') && strings.TrimFunc(word, unicode.IsUpper) == ""
		known := word == "" || name || hasWord(source, word) ||
			(quoted && quotedWords[word]) || (!quoted && serverWords[strings.ToLower(word)]) ||
			((previous == "user_script" || (previous == "argument" && gap == " #")) && len(word) < 6 && strings.TrimFunc(word, unicode.IsDigit) == "") ||
			(!r.ByScript && (previous == "User" || isCode))
		if len(strings.Trim(gap, " "+quotes)) > maxPunctuation && !strings.Contains(source, gap) {
			gap = " " + mask + " "
		}
		if known {
			text.WriteString(gap + word)
		} else if !masking {
			text.WriteString(gap + mask)
		}
		masking = !known
		previous = word
	}
	return text.String()
}

// leading takes a word, or else the gap before one, from the start of text.
func leading(text *string, word bool) string {
	end := 0
	for end < len(*text) && inWord((*text)[end]) == word {
		end++
	}
	taken := (*text)[:end]
	*text = (*text)[end:]
	return taken
}

func inWord(c byte) bool {
	return ('a' <= c|0x20 && c|0x20 <= 'z') || ('0' <= c && c <= '9') || c == '_' || c > unicode.MaxASCII
}

// hasWord reports whether source has word as a whole, or behind an escape such as \n.
func hasWord(source, word string) bool {
	for start := 0; ; start++ {
		skipped := strings.Index(source[start:], word)
		if skipped < 0 {
			return false
		}
		start += skipped
		end := start + len(word)
		if (start == 0 || !inWord(source[start-1]) || strings.HasSuffix(source[:start-1], `\`)) && (end == len(source) || !inWord(source[end])) {
			return true
		}
	}
}
