// Package errorreply knows what a server's error replies mean: which of them
// prove that a command had no effect, and which may pass. It also removes keys,
// values and passwords from their text.
package errorreply

import (
	"regexp"
	"slices"
	"strings"
)

// prefix matches what some servers put before an error's own code: Redis 6.2 and
// miniredis for one raised in a script, Kvrocks, and Redis Enterprise.
var prefix = regexp.MustCompile(
	`^ERR (?:Error running script .*@user_script: ?\d+: -?|Error compiling script .*?:\d+: |Invalid argument: |)([A-Z]{3,} .*)`)

// Code returns the word that says what kind of error a reply is, such as MOVED.
// Valkey's REDIRECT, with which a replica outside a cluster refuses, counts as READONLY.
func Code(reply string) string {
	code, _ := split(reply)
	return code
}

func split(reply string) (code, detail string) {
	if strings.HasPrefix(reply, "ERR ") && !strings.HasPrefix(reply, "ERR ACL ") {
		if inner := prefix.FindStringSubmatch(reply); inner != nil {
			reply = inner[1]
		}
	}
	if code, detail, _ = strings.Cut(reply, " "); code == "REDIRECT" {
		code = "READONLY"
	}
	return code, detail
}

// WrongType reports whether reply says that the key holds no string.
func WrongType(reply string) bool {
	return Code(reply) == "WRONGTYPE" || strings.HasPrefix(reply, "ERR Key should be of string type")
}

// Transient reports whether the same command might succeed later.
func Transient(reply string) bool {
	switch code, detail := split(reply); code {
	case "LOADING", "BUSY", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "READONLY", "NOREPLICAS", "OOM", "MISCONF", "MOVED", "ASK":
		return true
	case "ERR":
		return hasPrefix(detail, transientDetails) || NonLocalKey(reply)
	}
	return hasPrefix(reply, envoyFailures)
}

var (
	// The first is a server's. The rest are how twemproxy and Predixy report trouble with one.
	transientDetails = []string{
		"max number of clients", "Connection timed out", "Connection refused", "Connection reset", "Broken pipe",
		"server connection close", "no server",
	}
	envoyFailures = []string{"upstream failure", "no upstream host", "finished with "}
)

// NonLocalKey reports whether a script found its key gone from a migrating slot.
// That happens in place of an ASK when the key expires just as the script starts.
func NonLocalKey(reply string) bool { return strings.Contains(reply, "access a non local key") }

// ScriptMark begins every error that a user's script has raised or returned.
const ScriptMark = "USERSCRIPT"

// A Reply is the error reply to an op.
type Reply struct {
	Text     string // without the mark
	ByScript bool   // a user's script has run, and these are its words, whatever they say
}

// Parse returns an error reply, which may have [ScriptMark].
func Parse(reply string) Reply {
	if text, marked := strings.CutPrefix(strings.TrimPrefix(reply, "ERR "), ScriptMark); marked {
		return Reply{Text: strings.TrimPrefix(text, " "), ByScript: true}
	}
	return Reply{Text: reply}
}

// NoEffect reports whether r proves that its command changed nothing. Any other error may
// be a proxy's, which has lost the real reply.
func (r Reply) NoEffect() bool {
	code, detail := split(r.Text)
	return !r.ByScript && (slices.Contains(refusalCodes, code) || (code == "ERR" && (hasPrefix(detail, rejections) || NonLocalKey(r.Text))))
}

// RaisedInScript reports whether r comes from a command in one of our own scripts, which are
// not wrapped. miniredis words those as errors in compiling, with a stack trace.
func (r Reply) RaisedInScript() bool {
	return slices.ContainsFunc([]string{"user_script", " script: ", "executing the script", "running script", "stack traceback"},
		func(sign string) bool { return strings.Contains(r.Text, sign) })
}

// refusalCodes are the codes of the errors that come before a command changes anything.
var refusalCodes = []string{
	"MOVED", "ASK", "TRYAGAIN", "CROSSSLOT", "CLUSTERDOWN", "LOADING", "OOM", "NOPERM", "BUSY", "NOREPLICAS", "READONLY", "REDIRECT",
	"MASTERDOWN", "MISCONF", "NOAUTH", "WRONGTYPE", "EXECABORT", "BUSYKEY", "BUSYGROUP", "NOGROUP",
}

// rejections begin the errors with which servers turn a command down before
// they change anything.
var rejections = []string{
	"max number of clients", "unknown command", "unknown subcommand", "Unknown subcommand", "wrong number of arguments",
	"syntax error", "Protocol error", "invalid expire time", "no such key", "index out of range", "offset is out of range",
	"value is not ", "value is out of range", "hash value is not ", "increment or decrement would overflow",
	"increment would produce NaN", "decrement would overflow", "string exceeds maximum allowed size", "min or max ",
	"bit is not ", "bit offset is not ", "resulting score is not a number", "The ID specified in XADD ", "Invalid stream ID",
	"Error compiling script (new function): user_script", "Error compiling script (new function): <string> ",
	"Unexpected flag in script shebang", "Unexpected engine in script shebang", "Unknown lua shebang option",
}

func hasPrefix(s string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(s, prefix) })
}
