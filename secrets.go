package redisbatch

import (
	"bytes"
	"slices"
	"strconv"
	"strings"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// secrets is what an error reply to some ops must not repeat: their keys, values and
// arguments. The source of a script is no secret.
type secrets struct {
	texts  []string
	source string
}

func (s *secrets) addOp(op *Op) {
	s.texts = slices.AppendSeq(s.texts, op.keys)
	s.addSource(op.source())
	s.add(op.value)
	s.add(op.old)
	if op.kind == opIncrement {
		s.texts = append(s.texts, strconv.FormatInt(op.by, 10))
	}

	var arg []byte
	rest := op.request[op.keyAt:]
	if kinds[op.kind].atomic {
		_, rest = op.parts()
	}
	for len(rest) > 0 {
		if rest[0] == '*' { // a command of an Atomic
			_, rest = resp.CutArray(rest)
			if arg, rest = resp.CutArg(rest); bytes.HasPrefix(arg, []byte("eval")) {
				arg, rest = resp.CutArg(rest)
				s.addSource(string(arg))
			}
			continue
		}
		arg, rest = resp.CutArg(rest)
		s.add(arg)
	}
}

func (s *secrets) addSource(source string) {
	if !strings.Contains(s.source, source) { // Many ops share a script.
		s.source += source
	}
}

func (s *secrets) add(text []byte) {
	if len(text) > 0 {
		s.texts = append(s.texts, string(text[:min(len(text), errorreply.MaxText)]))
	}
}

// A redactor removes secrets from the error replies to one call's items.
type redactor struct {
	in      *input
	first   int // of the items that secrets is for
	secrets secrets
	done    map[string]string // the replies that have been redacted with them
}

// redact returns an error reply to the given items, which share a command, without their secrets.
func (r *redactor) redact(reply string, items ...int) string {
	if errorreply.IsRedirect(reply) {
		return reply
	}
	if r.secrets.texts == nil || r.first != items[0] { // an Atomic or a list can have many errors
		r.first, r.secrets, r.done = items[0], secrets{}, map[string]string{}
		for _, i := range items {
			r.secrets.addOp(r.in.at(i))
		}
	}
	if _, ok := r.done[reply]; !ok {
		r.done[reply] = errorreply.Redact(reply, r.secrets.source, r.secrets.texts)
	}
	return r.done[reply]
}

// redactElements redacts the errors among the elements of the reply to item i.
func (r *redactor) redactElements(reply []resp.Value, i int) {
	for n := 1; n < len(reply); n++ {
		if v := &reply[n]; v.Kind == resp.Error {
			v.Data = []byte(r.redact(string(v.Data), i))
		}
	}
}
