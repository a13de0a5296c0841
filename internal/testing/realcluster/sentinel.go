package realcluster

import (
	"context"
	"errors"
	"fmt"
	"net"
)

// MasterName is the name under which a Sentinel group's primary is known.
const MasterName = "primary"

// Sentinel is a primary and a replica, watched by one sentinel. Its methods
// must not be called while Failover runs.
type Sentinel struct {
	primary, replica, sentinel *Server
}

// StartSentinel starts a group, and returns once the sentinel could fail over.
// The caller must call Close.
func StartSentinel() (*Sentinel, error) {
	s := &Sentinel{}
	if err := s.start(); err != nil {
		s.Close()
		return nil, fmt.Errorf("start a Sentinel group: %w", err)
	}
	return s, nil
}

func (s *Sentinel) start() (err error) {
	if s.primary, err = StartStandalone(); err != nil {
		return err
	}
	if s.replica, err = startServer(recipe{config: fmt.Sprintf("replicaof %s %d\n", host, s.primary.port)}); err != nil {
		return err
	}
	// A sentinel looks for replicas when it starts, and then only every ten seconds.
	if err := awaitSync(s.primary, s.replica); err != nil {
		return err
	}
	s.sentinel, err = startServer(recipe{
		config: fmt.Sprintf("sentinel monitor %[1]s %s %d 1\nsentinel down-after-milliseconds %[1]s 2000\n",
			MasterName, host, s.primary.port),
		args:     []string{"--sentinel"},
		readyLog: "+slave",
	})
	return err
}

// Addrs returns the sentinel's address, for FailoverOptions.SentinelAddrs.
func (s *Sentinel) Addrs() []string { return []string{s.sentinel.Addr()} }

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
		return errors.Join(notYet, s.sentinel.do("SENTINEL", "FAILOVER", MasterName))
	})
	if err == nil {
		s.primary, s.replica = s.replica, s.primary
	}
	return err
}

func (s *Sentinel) checkPromoted() error {
	named, err := s.sentinel.admin.Do(context.Background(), "SENTINEL", "GET-MASTER-ADDR-BY-NAME", MasterName).StringSlice()
	if err == nil && (len(named) != 2 || net.JoinHostPort(named[0], named[1]) != s.replica.Addr()) {
		err = fmt.Errorf("the sentinel names %v", named)
	}
	return err
}

// Close kills the three servers.
func (s *Sentinel) Close() {
	for _, server := range []*Server{s.sentinel, s.replica, s.primary} {
		if server != nil {
			server.Close()
		}
	}
}
