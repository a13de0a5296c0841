package target

import (
	"cmp"
	"errors"
	"net/url"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"
)

// A refused login is most often a password in the wrong place, or one that the URL has changed.
const (
	nodesAdvice    = "write redis://user:password@host, or redis://:password@host if there is no user"
	sentinelAdvice = "Sentinel's own login goes before the hosts, as in redis://:password@host, and the servers' in username= and password="
	watchedAdvice  = "the servers' login goes in username= and password=, with a + written as %2B; the one before the hosts is Sentinel's"
)

var (
	// urlParts has the scheme and the login, the hosts, and the path and the query.
	urlParts = regexp.MustCompile(`(?is)^((?:rediss?|valkeys?|unix)://(?:[^/?#]*@)?)([^/?#]*)(.*)$`)

	// freeText matches the options whose values may well hold an @.
	freeText = regexp.MustCompile(`[?&](username|password|client_name)=[^&]*`)

	errEscape = errors.New("the URL has a character that must be escaped: in a user or password, " +
		"write % as %25, / as %2F, ? as %3F, # as %23, @ as %40, & as %26, ; as %3B and a space as %20")
)

// FromURL leaves the meaning of a URL to go-redis's parsers. It only prepares the URL
// for them, and refuses one that they would misread or quote a password from.
func FromURL(typed string) (t Target, err error) {
	u, addrs, err := split(strings.TrimSpace(typed))
	if err != nil {
		return t, err
	}
	query, err := url.ParseQuery(u.RawQuery) // go-redis would drop a malformed option
	if err != nil {
		return t, errEscape
	}
	if query.Has("master_name") {
		t, err = parseSentinel(u, addrs)
	} else {
		t, err = parseNodes(u, query, addrs)
	}
	if err != nil && (query.Has("password") || query.Has("username")) && strings.Contains(err.Error(), "unexpected option") {
		return t, errors.New("the URL has an unexpected option: username= or password= needs master_name=, and an & in it must be written %26; " +
			"without Sentinel, " + nodesAdvice)
	}
	return t, err
}

// split returns the URL with only its first host, and the addresses of them all.
func split(text string) (u *url.URL, addrs []string, err error) {
	parts := urlParts.FindStringSubmatch(text)
	if parts == nil {
		return nil, nil, errors.New("the URL must start with redis://, rediss:// or unix://, as in redis://host:6379")
	}
	start := parts[1]
	hosts := parts[2]
	rest := parts[3]
	unix := strings.EqualFold(start[:4], "unix")
	switch bare := freeText.ReplaceAllString(rest, ""); {
	case strings.Contains(hosts+bare, "://"):
		return nil, nil, errors.New("there is more than one URL: list the hosts in one, as in redis://host1:6379,host2:6379")
	case strings.Contains(rest, "#") || (!unix && strings.Contains(bare, "@")): // A password has been cut in two.
		return nil, nil, errEscape
	case unix && (hosts != "" || !strings.HasPrefix(rest, "/")):
		return nil, nil, errors.New("a unix URL needs an absolute path, as in unix:///run/redis.sock, and any / in a password written %2F")
	}
	if u, err = url.Parse(start + rest); err != nil {
		return nil, nil, errEscape
	}
	if unix {
		addrs = []string{u.Path}
		u.Scheme = "redis"
		u.Path = ""
		return u, addrs, nil
	}
	hosts = strings.ReplaceAll(cmp.Or(hosts, "localhost"), "%25", "%") // before the zone of an IPv6 host
	if addrs, err = cleanAddrs([]string{hosts}); err != nil {
		return nil, nil, err
	}
	u.Scheme = strings.Replace(u.Scheme, "valkey", "redis", 1)
	u.Host = addrs[0]
	return u, addrs, nil
}

// parseNodes needs two parsers: ParseURL knows the database and two older names of
// options, and ParseClusterURL the further seeds and the options of a cluster.
func parseNodes(u *url.URL, query url.Values, addrs []string) (t Target, err error) {
	own := url.Values{}
	for _, name := range []string{"db", "idle_timeout", "max_conn_age"} {
		own[name] = query[name]
		query.Del(name)
	}
	u.RawQuery = own.Encode()
	single, err := redis.ParseURL(u.String())
	if err != nil {
		return t, err
	}
	u.RawQuery = query.Encode()
	cluster, err := redis.ParseClusterURL(u.String())
	if err != nil {
		return t, err
	}
	t.Nodes = serversOf(cluster, nodesAdvice)
	t.Nodes.Addrs = append(addrs, cluster.Addrs[1:]...)
	t.Nodes.ConnMaxIdleTime = cmp.Or(cluster.ConnMaxIdleTime, single.ConnMaxIdleTime)
	t.Nodes.ConnMaxLifetime = cmp.Or(cluster.ConnMaxLifetime, single.ConnMaxLifetime)
	t.selectDB(single.DB)
	return t, nil
}

func parseSentinel(u *url.URL, addrs []string) (t Target, err error) {
	o, err := redis.ParseFailoverURL(u.String())
	switch {
	case err != nil:
		return t, err
	case o.MasterName == "" || u.Host == "":
		return t, errors.New("a Sentinel URL needs a host and a master_name")
	}
	t.Nodes = serversOf(&redis.ClusterOptions{
		Addrs:    append(addrs, o.SentinelAddrs[1:]...),
		Username: o.Username, Password: o.Password, AuthEmptyPassword: o.AuthEmptyPassword, TLSConfig: o.TLSConfig,
		ClientName: o.ClientName, Protocol: o.Protocol, DisableIdentity: o.DisableIdentity, IdentitySuffix: o.IdentitySuffix,
		DialTimeout: o.DialTimeout, ReadTimeout: o.ReadTimeout, WriteTimeout: o.WriteTimeout, MaxActiveConns: o.MaxActiveConns,
		ConnMaxIdleTime: o.ConnMaxIdleTime, ConnMaxLifetime: o.ConnMaxLifetime, ConnMaxLifetimeJitter: o.ConnMaxLifetimeJitter,
		ReadOnly: o.ReplicaOnly || o.RouteByLatency || o.RouteRandomly,
	}, watchedAdvice)
	t.useSentinels(o, sentinelAdvice)
	t.selectDB(o.DB)
	return t, nil
}

// serversOf takes the options of a URL. go-redis would have every certificate be for the
// first host, which here becomes only one of the names that it may be for.
func serversOf(o *redis.ClusterOptions, loginAdvice string) Servers {
	s := Servers{ClusterOptions: *o, LoginAdvice: loginAdvice}
	if o.TLSConfig != nil {
		s.URLHost = o.TLSConfig.ServerName
		o.TLSConfig.ServerName = ""
	}
	return s
}
