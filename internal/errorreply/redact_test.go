package errorreply

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
)

func TestAServersErrorKeepsOnlyTheServersWords(t *testing.T) {
	for reply, want := range map[string]string{
		"ERR member tangerine does not exist":                                     "ERR member *** does not exist",
		"ERR unknown argument: PLUM":                                              "ERR unknown argument: ***",
		"ERR bad 4111 1111-1111":                                                  "ERR bad ***",
		"ERR invalid longitude,latitude pair 213.500000,52.500000":                "ERR invalid longitude,latitude pair ***",
		"ERR unknown command 'json.set', with args beginning with: 'key' 'st":     "ERR unknown command 'json.set', with args beginning with: '***",
		"ERR unknown command `auth`, with args beginning with: `password`, ":      "ERR unknown command `auth`, with args beginning with: `***`, ",
		"ERR unknown command 'x', with args beginning with: 'command' 'value' ":   "ERR unknown command 'x', with args beginning with: '***' ",
		"ERR unknown command 'auth', with args beginning with: '!@#$%^' ":         "ERR unknown command 'auth', with args beginning with *** ",
		`ERR it has "the stored data"`:                                            `ERR it has "***"`,
		"CROSSSLOT Keys differ (key='it's')":                                      "CROSSSLOT Keys differ (key='***')",
		"NOPERM User app has no permissions to access the 'user' key":             "NOPERM User app has no permissions to access the '***' key",
		"ERR " + strings.Repeat("no ", maxText):                                   "ERR " + strings.Repeat("no ", (maxText-4)/3),
		"MOVED 12 [::1]:7000":                                                     "",
		"NOQUORUM not enough":                                                     "",
		"ERR wrong number of arguments for 'xgroup|create' command":               "",
		"READONLY You can't write against a read only replica.":                   "",
		"OOM command not allowed when used memory > 'maxmemory'.":                 "",
		"WRONGPASS invalid username-password pair or user is disabled.":           "",
		"LOADING Redis is loading the dataset in memory":                          "",
		"NOREPLICAS Not enough good replicas to write.":                           "",
		"CROSSSLOT Keys in request don't hash to the same slot":                   "",
		"TRYAGAIN Multiple keys request during rehashing of slot":                 "",
		"ERR value is not an integer or out of range":                             "",
		"BUSY Redis is busy running a script. You can only call SCRIPT KILL.":     "",
		"ERR The ID specified in XADD is equal or smaller than the target stream": "",
	} {
		if want == "" {
			want = reply
		}
		assert.Equal(t, want, New(reply).Error())
	}
}

func TestAScriptsErrorAlsoKeepsTheWordsOfItsSource(t *testing.T) {
	const source = `local order if x then return {err="RATELIMITED try\nlater, über 10"} end return order.price`
	for reply, want := range map[string]string{
		"RATELIMITED try later, über 10": "RATELIMITED try later, über 10",
		"RATELIMITED 11 RATE limited":    "RATELIMITED ***",
		"TANGERINE":                      "***",
		"MOVED 12 ann:7000":              "MOVED ***",
		"unknown command 'tangerine'":    "unknown command '***'",
		"User ann is missing":            "User *** is missing",
		"ERR user_script:12: attempt to index local 'order' (a nil value)": "ERR user_script:12: attempt to index local 'order' (a nil value)",
	} {
		assert.Equal(t, want, Reply{Text: reply, ByScript: true}.Redact(source))
	}
}

func TestGoRedisRecognisesTheErrors(t *testing.T) {
	assert.True(t, redis.IsOOMError(New("OOM command not allowed")))
	assert.True(t, redis.IsReadOnlyError(New("REDIRECT 10.0.0.1:6379")))
}

func TestScrub(t *testing.T) {
	assert.Equal(t, Verbatim("ERR no command AUTH ***"), Scrub(fmt.Errorf("login: %w", Verbatim("ERR no command AUTH app tangerine"))))
	plain := fmt.Errorf("login: %w", Verbatim("NOAUTH Authentication required."))
	assert.Equal(t, plain, Scrub(plain))
	assert.Equal(t, io.EOF, Scrub(io.EOF))
	assert.NoError(t, Scrub(nil))
}

func FuzzRedact(f *testing.F) {
	f.Add("ERR no '", "' here")
	f.Add("unknown command '", "\"")
	f.Add("user_script:", "' command")
	f.Fuzz(func(t *testing.T, before, after string) {
		const secret = "tangerine"
		if !strings.Contains(before+after, secret) {
			assert.NotContains(t, Reply{Text: before + secret + after, ByScript: true}.Redact(before+after), secret)
		}
	})
}
