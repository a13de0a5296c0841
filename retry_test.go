package redisbatch

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/plan"
)

// Each op is a write or a read on one key, and then what became of it: + answered, - refused
// for now, ! refused for good, ? sent and lost, and . not sent, since it did not fit. Afterwards
// it is OK, Failed or Unknown, or is to be sent again (a).
func TestWhatASequenceDoesAfterItsSetbacks(t *testing.T) {
	for ops, want := range map[string]string{
		"w- r+ r+":    "a a a",
		"w- r+ w-":    "a a a",
		"w- r+ w+":    "F O O",
		"r- w+ r+":    "F O O",
		"w+ w- r+":    "O a a",
		"w! r+ w+":    "F O O",
		"w- w!":       "a a",
		"w- w! w+":    "F F O",
		"w- w?":       "F U",
		"w? r? w.":    "U F F",
		"w+ r? r.":    "O a a",
		"w! w. r.":    "F a a",
		"w+ w+ w- w.": "O O a a",
	} {
		words := strings.Fields(ops)
		c := acquireCall(t.Context(), &Client{opts: Options{MaxAttempts: 2}}, len(words))
		l := &c.ledger
		for _, word := range words {
			l.in.ops = append(l.in.ops, map[byte]Op{'w': Put("k", nil, 0), 'r': Get("k")}[word[0]])
		}
		l.check()
		l.needResults()
		plan.Link(t.Context(), &l.Batch, l.in.key)

		var sent []int
		var setbacks []setback
		for i, word := range words {
			f := newFailure(nil, resend, errors.New("refused"))
			switch f.noReply = word[1] == '?'; {
			case word[1] == '.':
				continue
			case word[1] == '+':
				l.results[i].Status = OK
				l.finish(i)
			case word[1] == '!':
				f.remedy = giveUp
			case word == "w?":
				f.remedy = inDoubt
			}
			if sent = append(sent, i); word[1] != '+' {
				setbacks = append(setbacks, setback{failure: *f, item: i})
			}
		}
		(&retrier{call: c}).settle(sent, setbacks)

		got := make([]string, len(words))
		for i := range got {
			if l.Items[i].Finished {
				got[i] = l.results[i].Status.String()[:1]
			}
		}
		if l.Unplanned.Len == 1 {
			for i, more := l.Unplanned.Head, true; more; more = i != 0 {
				got[i] += "a"
				i = l.Successor(i)
			}
		}
		assert.Equal(t, want, strings.Join(got, " "), ops)
	}
}
