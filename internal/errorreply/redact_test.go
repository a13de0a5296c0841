package errorreply

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
)

func TestRedact(t *testing.T) {
	const (
		source   = "local order = nil return order.price"
		indexNil = "ERR user_script:1: attempt to index local 'order' (a nil value) script: 1f, on @user_script:1."
	)
	for _, c := range []struct {
		reply   string
		secrets []string
		want    string
	}{
		{"ERR member tangerine does not exist", []string{"tangerine"}, "ERR member *** does not exist"},
		{"ERR unknown argument: PLUM", []string{"plum"}, "ERR unknown argument: ***"},
		{"ERR no_such_xorangey", []string{"orange"}, "ERR no_such_x***y"},
		{"ERR bad pin 42", []string{"42"}, "ERR bad pin ***"},
		{"ERR cut short: tangerine-and-", []string{"tangerine-and-more"}, "ERR cut short: ***"},
		{"ERR bad card 4111111111111111", []string{`{"card":"4111111111111111"}`}, "ERR bad card ***"},
		{"ERR no a  b", []string{"a\r\nb"}, "ERR no ***"},
		{"ERR invalid longitude,latitude pair 213.500000,52.500000", []string{"213.5", "52.5"}, "ERR invalid longitude,latitude pair ***,***"},
		{"PLUM is taken", []string{"PLUM"}, "*** is taken"},
		{"ERR unknown command 'unlink', with args beginning with: 'k' 'st", nil, "ERR unknown command 'unlink', with args beginning with: '***' '***"},
		{"ERR unknown command `unlink`, with args beginning with: `k`, ", nil, "ERR unknown command `unlink`, with args beginning with: `***`, "},
		{`ERR it holds "stored data"`, nil, `ERR it holds "***"`},
		{"ERR it holds 'o'", []string{"o"}, "ERR it holds '***'"},
		{"CROSSSLOT Keys differ (first-key='it's')", nil, "CROSSSLOT Keys differ (first-key='***')"},
		{"ERR " + strings.Repeat("x", 2*MaxText), nil, "ERR " + strings.Repeat("x", MaxText-4) + "..."},

		{indexNil, []string{"1", "a", "", "value", "nil", "index", "ERR", "dex"}, indexNil},
		{"ERR user_script:120: out of stock", []string{"120", "to", "out!"}, "ERR user_script:120: out of stock"},
		{"ERR wrong number of arguments for 'hset' command", []string{"hset"}, "ERR wrong number of arguments for 'hset' command"},
		{"READONLY You can't write, and won't.", []string{"READONLY"}, "READONLY You can't write, and won't."},
	} {
		assert.Equal(t, c.want, Redact(c.reply, source, c.secrets))
	}
}

func TestGoRedisRecognisesTheErrors(t *testing.T) {
	assert.True(t, redis.IsOOMError(New("OOM command not allowed", "OOM")))
	assert.True(t, redis.IsReadOnlyError(New("REDIRECT 10.0.0.1:6379")))
}

func TestScrub(t *testing.T) {
	echo := fmt.Errorf("login: %w", Verbatim("ERR no command AUTH app tangerine"))
	assert.Equal(t, Verbatim("ERR no command AUTH app ***"), Scrub(echo, "", "tangerine"))
	assert.Equal(t, echo, Scrub(echo, "plum"))
	assert.Equal(t, io.EOF, Scrub(io.EOF, "EOF"))
	assert.NoError(t, Scrub(nil, "plum"))
}

func FuzzRedact(f *testing.F) {
	f.Add("ERR no '", "0123456789", "' here")
	f.Add("ERR 1.5", "1.5", "\"")
	f.Fuzz(func(t *testing.T, before, secret, after string) {
		reply := before + secret + after
		redacted := Redact(reply, before, []string{secret})
		if len(secret) >= minInsideWord && !strings.ContainsAny(secret, "*.") && !fixedWords.MatchString(reply) {
			assert.NotContains(t, redacted, secret)
		}
	})
}
