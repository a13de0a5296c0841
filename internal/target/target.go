// Package target turns addresses, URLs and go-redis's options into the one form
// that a Client is opened from.
//
// Any part of a mistyped address or URL may be a password, so an error quotes a part
// only where it cannot be one.
package target

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

// A Target says how to find the servers and log in to them.
type Target struct {
	Nodes      Servers  // those that hold the data
	Sentinels  *Servers // nil unless Sentinel names the nodes
	MasterName string
}

// Servers says how to connect to one kind of server.
type Servers struct {
	redis.ClusterOptions
	URLHost     string // a name that any of their certificates may be for, or ""
	LoginAdvice string // what to check when a login is refused
}

// FromCluster copies o.
func FromCluster(o *redis.ClusterOptions) (t Target, err error) {
	t.Nodes = Servers{ClusterOptions: *o, LoginAdvice: "check Username and Password"}
	if len(o.Addrs) > 0 || o.ClusterSlots == nil {
		t.Nodes.Addrs, err = cleanAddrs(o.Addrs)
	}
	return t, err
}

// FromUniversal copies o.
func FromUniversal(o *redis.UniversalOptions) (t Target, err error) {
	if o.DB < 0 {
		return t, errors.New("the database number is negative")
	}
	clean := *o
	if clean.Addrs, err = cleanAddrs(o.Addrs); err != nil {
		return t, err
	}
	t, err = FromCluster(clean.Cluster())
	if o.MasterName != "" {
		t.useSentinels(clean.Failover(), "check SentinelUsername and SentinelPassword")
	}
	t.selectDB(o.DB)
	return t, err
}

// useSentinels takes the addresses of t.Nodes for those of Sentinels, which have a login of their own.
func (t *Target) useSentinels(o *redis.FailoverOptions, loginAdvice string) {
	t.MasterName = o.MasterName
	t.Sentinels = &Servers{URLHost: t.Nodes.URLHost, LoginAdvice: loginAdvice, ClusterOptions: redis.ClusterOptions{
		Addrs: t.Nodes.Addrs, Dialer: o.Dialer, TLSConfig: o.TLSConfig, OnConnect: o.OnConnect, ClientName: o.ClientName,
		Username: o.SentinelUsername, Password: o.SentinelPassword, AuthEmptyPassword: o.SentinelAuthEmptyPassword,
		DialTimeout: o.DialTimeout, ReadTimeout: min(o.ReadTimeout, 0), DisableIdentity: true,
	}}
	t.Nodes.Addrs = nil
}

// selectDB has every handshake select db, and fail if the server will not.
func (t *Target) selectDB(db int) {
	if db != 0 {
		t.Nodes.NewClient = func(o *redis.Options) *redis.Client {
			o.DB = db
			return redis.NewClient(o)
		}
	}
}

// cleanAddrs returns host:port for each address. It splits them at commas, drops
// the spaces around them, and adds the default port. A socket's path stays a path.
func cleanAddrs(typed []string) (addrs []string, err error) {
	for _, list := range typed {
		if list = strings.TrimSpace(list); strings.HasPrefix(list, "/") {
			addrs = append(addrs, list)
			continue
		}
		if strings.Contains(list, "://") || strings.Contains(list, "@") {
			return nil, fmt.Errorf("address %d is a URL or has a login: give a URL to OpenURL, or list host:port and set Username and Password", len(addrs)+1)
		}
		for addr := range strings.SplitSeq(strings.TrimRight(list, ",/"), ",") {
			if addr, err = cleanAddr(strings.TrimSpace(addr)); err != nil {
				return nil, fmt.Errorf("address %d %w", len(addrs)+1, err)
			}
			addrs = append(addrs, addr)
		}
	}
	if len(addrs) == 0 {
		return nil, errors.New("there is no address in Addrs: list a node as host:port")
	}
	return addrs, nil
}

var hostAndPort = regexp.MustCompile(`^(\[[^\[\]\s]+\]|[^\[\]\s:/?#=;"']*)(?::(\d+))?$`)

func cleanAddr(addr string) (string, error) {
	parts := hostAndPort.FindStringSubmatch(addr)
	switch {
	case addr == "":
		return "", errors.New("is empty: list a node as host:port")
	case parts == nil && strings.Count(addr, ":") > 1 && !strings.HasPrefix(addr, "["):
		return "", errors.New("has several colons: put commas between addresses, and an IPv6 host in brackets, as in [::1]:6379")
	case parts == nil:
		return "", errors.New("is not a host and a port number, such as redis.example:6379")
	case parts[2] == "":
		return net.JoinHostPort(strings.Trim(addr, "[]"), "6379"), nil
	}
	if port, err := strconv.ParseUint(parts[2], 10, 16); err != nil || port == 0 {
		return "", errors.New("has a port outside 1 to 65535")
	}
	return addr, nil
}
