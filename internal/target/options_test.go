package target

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// obeyed has the options that a Client from Open acts on, under go-redis's names.
var obeyed = strings.Fields(`Addrs SentinelAddrs MasterName DB ClusterSlots ClusterStateReloadInterval
	Dialer TLSConfig NewClient OnConnect ClientName Protocol DisableIdentity DisableIndentity IdentitySuffix
	Username Password AuthEmptyPassword CredentialsProvider CredentialsProviderContext StreamingCredentialsProvider
	SentinelUsername SentinelPassword SentinelAuthEmptyPassword
	DialTimeout ReadTimeout WriteTimeout ConnMaxIdleTime ConnMaxLifetime ConnMaxLifetimeJitter MaxActiveConns`)

// listed returns the names that the manual's table gives in one row. A * stands for any letters.
func listed(t *testing.T, row string) *regexp.Regexp {
	manual, err := os.ReadFile("../../docs/servers.md")
	require.NoError(t, err)
	_, rest, found := strings.Cut(string(manual), "\n| "+row+" |")
	require.True(t, found, row)
	cell, _, _ := strings.Cut(rest, "\n")
	var names []string
	for _, match := range regexp.MustCompile("`([\\w*]+)`").FindAllStringSubmatch(cell, -1) {
		names = append(names, strings.ReplaceAll(match[1], "*", `\w*`))
	}
	return regexp.MustCompile("^(" + strings.Join(names, "|") + ")$")
}

// A URL's parameters set these same fields, and go-redis refuses any other.
func TestEachOptionOfGoRedisIsObeyedOrListedAsHavingNoEffect(t *testing.T) {
	permits, ignored := listed(t, "Only permit `ReadFromReplicas`"), listed(t, "No effect")
	for _, options := range []any{redis.ClusterOptions{}, redis.UniversalOptions{}, redis.FailoverOptions{}} {
		for field := range reflect.TypeOf(options).Fields() {
			verdicts := []bool{!field.IsExported(), slices.Contains(obeyed, field.Name), permits.MatchString(field.Name), ignored.MatchString(field.Name)}
			assert.Len(t, slices.DeleteFunc(verdicts, func(yes bool) bool { return !yes }), 1,
				"%T.%s must be either obeyed or listed in docs/servers.md", options, field.Name)
		}
	}
}

// valueIn returns the field of t that an option ends up in, or the zero Value for one that has none.
func valueIn(t Target, option string) reflect.Value {
	if name, ok := strings.CutPrefix(option, "Sentinel"); ok {
		return reflect.ValueOf(*t.Sentinels).FieldByName(name)
	}
	return reflect.ValueOf(t.Nodes).FieldByName(option)
}

func TestEachObeyedOptionSurvivesTheWayFromUniversalOptionsAndURLs(t *testing.T) {
	words := regexp.MustCompile(`([a-z])([A-Z])`)
	for _, option := range obeyed {
		if slices.Contains([]string{"Addrs", "SentinelAddrs", "MasterName", "DB", "StreamingCredentialsProvider"}, option) {
			continue // They change their form, and have tests of their own.
		}
		universal := &redis.UniversalOptions{Addrs: []string{"a:1"}, MasterName: "main"}
		field := reflect.ValueOf(universal).Elem().FieldByName(option)
		switch field.Kind() {
		case reflect.Invalid:
			continue
		case reflect.String:
			field.SetString("1")
		case reflect.Bool:
			field.SetBool(true)
		case reflect.Func:
			field.Set(reflect.MakeFunc(field.Type(), nil))
		case reflect.Pointer:
			field.Set(reflect.New(field.Type().Elem()))
		default:
			field.SetInt(int64(time.Second))
		}
		got, err := FromUniversal(universal)
		require.NoError(t, err)
		assert.False(t, valueIn(got, option).IsZero(), option)

		parameter := strings.ToLower(words.ReplaceAllString(option, "${1}_$2")) + "=1"
		if option == "ConnMaxLifetimeJitter" {
			parameter += "&conn_max_lifetime=2"
		}
		for _, url := range []string{"redis://a?", "redis://a?master_name=main&"} {
			if got, err := FromURL(url + parameter); err != nil {
				assert.ErrorContains(t, err, "unexpected option", parameter)
			} else {
				assert.False(t, valueIn(got, option).IsZero(), url+parameter)
			}
		}
	}
}
