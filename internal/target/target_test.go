package target

import (
	"net/url"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// dbOf returns the database that t's connections select. Nothing is dialled.
func dbOf(t Target) int {
	if t.Nodes.NewClient == nil {
		return 0
	}
	client := t.Nodes.NewClient(&redis.Options{Addr: "unused.invalid:1"})
	defer client.Close()
	return client.Options().DB
}

func TestURLsAsPeopleTypeThem(t *testing.T) {
	type meaning struct {
		addrs          []string
		user, password string
		db             int
	}
	one, two := []string{"a.example:6379"}, []string{"a.example:1", "b.example:2"}
	for typed, want := range map[string]meaning{
		"redis://a.example:6379":                  {addrs: one},
		"Valkey://a.example":                      {addrs: one},
		"valkeys://a.example":                     {addrs: one},
		"REDIS://a.example":                       {addrs: one},
		" \tredis://a.example:6379/\r\n":          {addrs: one},
		"redis://a.example/3/":                    {addrs: one, db: 3},
		"redis://a.example?db=3":                  {addrs: one, db: 3},
		"redis://a.example/0?":                    {addrs: one},
		"redis://:p%40%2F%23%2Cw@a.example":       {addrs: one, password: "p@/#,w"},
		"redis://app:p@s,s:w@a.example/3":         {addrs: one, user: "app", password: "p@s,s:w", db: 3},
		"redis://a.example?client_name=me@work":   {addrs: one},
		"redis://a.example:1,b.example:2/3":       {addrs: two, db: 3},
		"redis://:pw@a.example:1, b.example:2,":   {addrs: two, password: "pw"},
		"redis://a.example:1/3?addr=b.example:2":  {addrs: two, db: 3},
		"redis://[::1]:7000,[2001:db8::1]":        {addrs: []string{"[::1]:7000", "[2001:db8::1]:6379"}},
		"redis://[fe80::1%25eth0]:7000":           {addrs: []string{"[fe80::1%eth0]:7000"}},
		"redis:///3":                              {addrs: []string{"localhost:6379"}, db: 3},
		"redis://:7000":                           {addrs: []string{":7000"}},
		"UNIX://app:pw@/run/redis@1/r.sock?db=3":  {addrs: []string{"/run/redis@1/r.sock"}, user: "app", password: "pw", db: 3},
		"unix:///run/my%20redis.sock?protocol=2 ": {addrs: []string{"/run/my redis.sock"}},
	} {
		got, err := FromURL(typed)
		if assert.NoError(t, err, typed) {
			assert.Equal(t, want, meaning{got.Nodes.Addrs, got.Nodes.Username, got.Nodes.Password, dbOf(got)}, typed)
			assert.Nil(t, got.Sentinels, typed)
		}
	}
}

func TestAURLTakesTheOptionsOfEachParser(t *testing.T) {
	got, err := FromURL("REDISS://a.example/3?read_timeout=2s&idle_timeout=1m&max_conn_age=1h&read_only=true&skip_verify=true")
	require.NoError(t, err)
	o := got.Nodes
	assert.Equal(t, []time.Duration{2 * time.Second, time.Minute, time.Hour}, []time.Duration{o.ReadTimeout, o.ConnMaxIdleTime, o.ConnMaxLifetime})
	assert.True(t, o.ReadOnly && o.TLSConfig.InsecureSkipVerify)
	assert.Equal(t, []string{"a.example", ""}, []string{o.URLHost, o.TLSConfig.ServerName})

	got, err = FromURL("rediss://watcher:one@a:1,b:2/3?master_name=main&addr=c:3&username=app&password=t@w://o&read_timeout=2s&replica_only=1")
	require.NoError(t, err)
	s, o := got.Sentinels, got.Nodes
	assert.ElementsMatch(t, []string{"a:1", "b:2", "c:3"}, s.Addrs)
	assert.Equal(t, []string{"main", "watcher", "one", "app", "t@w://o"}, []string{got.MasterName, s.Username, s.Password, o.Username, o.Password})
	assert.True(t, o.ReadOnly && o.TLSConfig != nil && o.ReadTimeout == 2*time.Second)
	assert.Equal(t, 3, dbOf(got))
}

func TestABadURLIsRefusedWithItsCauseAndWithoutThePassword(t *testing.T) {
	for typed, cause := range map[string]string{
		"":                                        "must start with redis://",
		"app:tangerine@host:6379":                 "must start with redis://",
		`"redis://:tangerine@host"`:               "must start with redis://",
		"http://:tangerine@host":                  "must start with redis://",
		"redis://app:tangerine":                   "not a host and a port",
		"redis://host:6379,password=tangerine":    "address 2 is not a host",
		"redis://:tangerine@host:70000":           "1 to 65535",
		"redis://:tangerine@::1":                  "in brackets",
		"redis://:tangerine@a:1,,b:2":             "address 2 is empty",
		"redis://:tangerine@host/three":           "invalid database number",
		"redis://:tangerine@host/-1":              "invalid database number",
		"redis://:tangerine@host/3/4":             "invalid URL path",
		"redis://:tangerine@host?timeout=1":       "unexpected option: timeout",
		"redis://:tangerine@host?db=3;protocol=2": "must be escaped",
		"redis://:12/tangerine@host":              "must be escaped",
		"redis://:12?tangerine@host":              "must be escaped",
		"redis://:12#tangerine@host":              "must be escaped",
		"redis://:%tangerine@host":                "must be escaped",
		"redis://:a tangerine@host":               "must be escaped",
		"redis://a:1,redis://:tangerine@b:2":      "more than one URL",
		"redis://a?master_name=m&password=a#b":    "must be escaped",
		"redis://a?master_name=":                  "needs a host and a master_name",
		"redis://a?password=tangerine":            "needs master_name",
		"redis://a?username=tangerine":            "user:password@host",
		"unix://redis.sock":                       "absolute path",
		"unix://:a/tangerine@/redis.sock":         "absolute path",

		"redis://a?master_name=m&password=a&tangerine": "%26",
	} {
		_, err := FromURL(typed)
		if assert.ErrorContains(t, err, cause, typed) {
			assert.NotContains(t, err.Error(), "tangerine", typed)
		}
	}
}

// Whatever stands around the word in a password, escaped or not, no error has it.
func FuzzAPasswordIsNeverQuoted(f *testing.F) {
	for _, seed := range []string{"/", "?", "#", "@", "%", "1/", "@a/", "?db=", "?password=&", "?client_name=x&"} {
		f.Add(seed, "")
		f.Add("", seed)
	}
	f.Fuzz(func(t *testing.T, before, after string) {
		password := before + "tangerine" + after
		for _, typed := range []string{"redis://app:" + password + "@host/3", "rediss://:" + password + "@a:1,b:2?master_name=m"} {
			if _, err := FromURL(typed); err != nil {
				require.NotContains(t, err.Error(), "tangerine", typed)
			}
		}
		got, err := FromURL("redis://" + url.UserPassword("app", password).String() + "@host")
		require.NoError(t, err)
		require.Equal(t, password, got.Nodes.Password)
	})
}

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	typed := []string{" a:1\n", "b", "c:3/", "d:4, e", "[::1]", "[::1]:7", "/run/a,b.sock"}
	got, err := FromUniversal(&redis.UniversalOptions{Addrs: typed})
	require.NoError(t, err)
	assert.Equal(t, []string{"a:1", "b:6379", "c:3", "d:4", "e:6379", "[::1]:6379", "[::1]:7", "/run/a,b.sock"}, got.Nodes.Addrs)
	assert.Equal(t, "b", typed[1])

	for addr, cause := range map[string]string{
		"redis://app:tangerine@host:6379": "OpenURL", "app:tangerine@host:6379": "Password", "redis://host": "OpenURL", " ": "empty",
		"app:tangerine": "port number", "host:6379/3": "port number", "host:": "port number", "host:0": "1 to 65535",
		"::1:6379": "brackets", "a:1 b:2": "commas",
	} {
		_, err := FromCluster(&redis.ClusterOptions{Addrs: []string{"a:1", addr}})
		if assert.ErrorContains(t, err, cause, addr) {
			assert.ErrorContains(t, err, "address 2", addr)
			assert.NotContains(t, err.Error(), "tangerine")
		}
	}
	_, err = FromUniversal(&redis.UniversalOptions{})
	assert.ErrorContains(t, err, "no address")
	_, err = FromUniversal(&redis.UniversalOptions{Addrs: []string{"a:1"}, DB: -1})
	assert.ErrorContains(t, err, "negative")
}
