package realcluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
)

// MasterName is the name under which a Sentinel group's primary is known.
const MasterName = "primary"

// SentinelConfig describes a Sentinel group. The zero value has one sentinel.
type SentinelConfig struct {
	Sentinels        int
	Epoch            int    // that of the first primary
	TLS              bool   // the sentinels' certificate is for localhost alone, and the servers' for 127.0.0.1
	Password         string // of the servers
	SentinelPassword string
}

// Sentinel is a primary and a replica, and the sentinels that watch them. Its methods
// must not be called while Failover runs.
type Sentinel struct {
	config           SentinelConfig
	authority        *authority
	primary, replica *Server
	sentinels        []*Server
}

// StartSentinel is [StartSentinels] with the zero SentinelConfig.
func StartSentinel() (*Sentinel, error) { return StartSentinels(SentinelConfig{}) }

// StartSentinels starts a group, and returns once each sentinel could fail over.
// The caller must call Close.
func StartSentinels(config SentinelConfig) (*Sentinel, error) {
	s := &Sentinel{config: config}
	if err := s.start(); err != nil {
		s.Close()
		return nil, fmt.Errorf("start a Sentinel group: %w", err)
	}
	return s, nil
}

func (s *Sentinel) start() (err error) {
	if s.config.TLS {
		if s.authority, err = newAuthority(); err != nil {
			return err
		}
	}
	r, err := s.authority.recipe(host)
	if err != nil {
		return err
	}
	if r.password = s.config.Password; r.password != "" {
		r.config += fmt.Sprintf("masterauth %q\n", r.password)
	}
	if s.primary, err = startServer(r); err != nil {
		return err
	}
	r.config += fmt.Sprintf("replicaof %s %d\n", host, s.primary.port)
	if s.replica, err = startServer(r); err != nil {
		return err
	}
	// A sentinel looks for replicas when it starts, and then only every ten seconds.
	if err := awaitSync(s.primary, s.replica); err != nil {
		return err
	}
	for range max(s.config.Sentinels, 1) {
		if err := s.addSentinel(s.primary.Addr(), "+slave", ""); err != nil {
			return err
		}
	}
	return nil
}

// AddCutOffSentinel adds a sentinel that takes the server at addr for the primary. It hears
// nothing from the others, tells them nothing, and changes no server's role.
func (s *Sentinel) AddCutOffSentinel(addr string) error {
	var config string
	for _, command := range []string{"PUBLISH", "SUBSCRIBE", "SLAVEOF", "REPLICAOF", "CLIENT"} {
		config += fmt.Sprintf("sentinel rename-command %s %s ECHO\n", MasterName, command)
	}
	ready := "+monitor"
	if addr == s.primary.Addr() {
		ready = "+slave"
	}
	return s.addSentinel(addr, ready, config)
}

func (s *Sentinel) addSentinel(addr, readyLog, config string) error {
	r, err := s.authority.recipe("localhost")
	if err != nil {
		return err
	}
	// Several never reach their quorum, so that a busy machine sets off no failover.
	r.config += fmt.Sprintf("sentinel monitor %[1]s %s %d\nsentinel config-epoch %[1]s %[4]d\nsentinel current-epoch %[4]d\n",
		MasterName, strings.Replace(addr, ":", " ", 1), 2*max(s.config.Sentinels, 1)-1, s.config.Epoch)
	if s.config.Sentinels <= 1 {
		r.config += fmt.Sprintf("sentinel down-after-milliseconds %s 2000\n", MasterName)
	}
	if s.config.Password != "" {
		r.config += fmt.Sprintf("sentinel auth-pass %s %q\n", MasterName, s.config.Password)
	}
	r.config += config
	r.args = []string{"--sentinel"}
	r.readyLog = readyLog
	r.password = s.config.SentinelPassword
	sentinel, err := startServer(r)
	if err == nil {
		s.sentinels = append(s.sentinels, sentinel)
	}
	return err
}

// Addrs returns the sentinels' addresses, for FailoverOptions.SentinelAddrs.
func (s *Sentinel) Addrs() (addrs []string) {
	for _, sentinel := range s.sentinels {
		addrs = append(addrs, sentinel.Addr())
	}
	return addrs
}

// Sentinel returns the sentinel at an index of Addrs. The first is the one that fails over.
func (s *Sentinel) Sentinel(index int) *Server { return s.sentinels[index] }

// RootFile returns the file of the certificate that has signed the group's. It needs SentinelConfig.TLS.
func (s *Sentinel) RootFile() string { return s.authority.rootFile() }

// Primary returns the server that is the primary now.
func (s *Sentinel) Primary() *Server { return s.primary }

// Replica returns the other server.
func (s *Sentinel) Replica() *Server { return s.replica }

// Failover promotes the replica, and returns once the sentinel names it as the
// primary. The old primary may have been stopped or frozen. If it was not, the
// sentinel demotes it some seconds later.
func (s *Sentinel) Failover() error {
	// A sentinel that gives a failover up would not try again for minutes, so it is asked
	// until it has succeeded. While one is under way it answers INPROG.
	err := await("the failover", func() error {
		notYet := s.checkPromoted()
		if notYet == nil {
			return nil
		}
		return errors.Join(notYet, s.sentinels[0].do("SENTINEL", "FAILOVER", MasterName))
	})
	if err == nil {
		s.primary, s.replica = s.replica, s.primary
	}
	return err
}

func (s *Sentinel) checkPromoted() error {
	named, err := s.sentinels[0].admin.Do(context.Background(), "SENTINEL", "GET-MASTER-ADDR-BY-NAME", MasterName).StringSlice()
	if err == nil && (len(named) != 2 || net.JoinHostPort(named[0], named[1]) != s.replica.Addr()) {
		err = fmt.Errorf("the sentinel names %v", named)
	}
	return err
}

// Close kills the servers and the sentinels.
func (s *Sentinel) Close() {
	for _, server := range append(s.sentinels, s.replica, s.primary) {
		if server != nil {
			server.Close()
		}
	}
	s.authority.close()
}
