// Package errorreply knows what a server's error replies mean: which of them
// prove that a command had no effect, and which may pass. It also removes keys,
// values and passwords from their text.
package errorreply

import (
	"regexp"
	"slices"
	"strings"
)

// wrapper matches what some servers put before an error's own code: Redis 6.2 and
// miniredis for one raised in a script, Kvrocks, and Redis Enterprise.
var wrapper = regexp.MustCompile(
	`^ERR (?:Error running script .*@user_script: ?\d+: -?|Error compiling script .*?:\d+: |Invalid argument: |)([A-Z]{3,} .*)`)

// Code returns the word that says what kind of error a reply is, such as MOVED.
// Valkey's REDIRECT, with which a replica outside a cluster refuses, counts as READONLY.
func Code(reply string) string {
	code, _ := split(reply)
	return code
}

func split(reply string) (code, detail string) {
	if strings.HasPrefix(reply, "ERR ") && !strings.HasPrefix(reply, "ERR ACL ") {
		if inner := wrapper.FindStringSubmatch(reply); inner != nil {
			reply = inner[1]
		}
	}
	if code, detail, _ = strings.Cut(reply, " "); code == "REDIRECT" {
		code = "READONLY"
	}
	return code, detail
}

var redirect = regexp.MustCompile(`^(?:MOVED|ASK) \d+ \S*:\d+$`)

// IsRedirect reports whether reply is a MOVED or ASK with a slot and an address, and no more.
func IsRedirect(reply string) bool { return redirect.MatchString(reply) }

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
func NonLocalKey(reply string) bool { return strings.Contains(reply, nonLocalKey) }

const nonLocalKey = "access a non local key"

// NoEffect reports whether reply proves that an ordinary command changed nothing.
// Any other error may be a proxy's, which has lost the real reply.
func NoEffect(reply string) bool {
	code, detail := split(reply)
	return slices.Contains(refusalCodes, code) || code == "ERR" && (hasPrefix(detail, rejections) || NonLocalKey(reply))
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
}

// FromScript reports whether reply is an error that a script raised once it was
// running. miniredis words those as errors in compiling, with a stack trace.
func FromScript(reply string) bool {
	if strings.HasPrefix(reply, "ERR Error compiling script") {
		return strings.Contains(reply, "stack traceback")
	}
	return strings.Contains(reply, "user_script") || strings.Contains(reply, " script: ") ||
		strings.Contains(reply, "executing the script") || strings.Contains(reply, "running script")
}

// beforeScript matches the errors of a server that has not started a script. A
// script can return any error after it has written, so a code alone is no proof:
// these are the servers' whole words.
var beforeScript = regexp.MustCompile(`^(?:(?:MOVED \d+|ASK \d+|REDIRECT) \S*:\d+$|CLUSTERDOWN (?:The cluster is down|Hash slot not served)|` +
	`TRYAGAIN Multiple keys request during rehashing of slot|CROSSSLOT Keys in request don't hash to the same slot|` +
	`LOADING \w+ is loading|BUSY \w+ is busy running|NOAUTH Authentication required|MASTERDOWN Link with |` +
	`NOPERM .*[Nn]o permissions to |ERR (?:unknown command|Error compiling script|max number of clients))`)

// ScriptNotRun reports whether reply proves that a script of any kind did not start.
func ScriptNotRun(reply string) bool {
	return beforeScript.MatchString(reply) && !FromScript(reply)
}

func hasPrefix(s string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(s, prefix) })
}
