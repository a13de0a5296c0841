package main

import (
	"context"
	"crypto/tls"
	"net"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

// A deployment is a kind of servers.
type deployment int

const (
	plainCluster deployment = iota
	clusterWithTLS
	singleServer
	behindSentinel
)

// A site is the servers of a cell, and the way to reach them.
type site struct {
	deployment deployment
	addrs      []string // of the primaries
	sentinels  []string
	tls        *tls.Config
	nodeOf     func(key string) int
	dial       func(ctx context.Context, network, addr string) (net.Conn, error)
}

// site returns empty servers for c.
func (s *session) site(c cell) site {
	at := site{deployment: c.on, nodeOf: func(string) int { return 0 }}
	switch c.on {
	case plainCluster:
		cluster := s.cluster(max(c.primaries, 3))
		at.addrs, at.nodeOf = cluster.Addrs(), cluster.NodeOf
	case clusterWithTLS:
		cluster := must(realcluster.Start(realcluster.Config{TLS: true}))
		s.stops = append(s.stops, cluster.Close)
		at.addrs, at.nodeOf, at.tls = cluster.Addrs(), cluster.NodeOf, cluster.TLSConfig()
		at.dial = (&tls.Dialer{Config: at.tls}).DialContext
		return at
	case singleServer:
		server := must(realcluster.StartStandalone())
		s.stops = append(s.stops, server.Close)
		at.addrs = []string{server.Addr()}
	case behindSentinel:
		group := must(realcluster.StartSentinel())
		s.stops = append(s.stops, group.Close)
		at.addrs, at.sentinels = []string{group.Primary().Addr()}, group.Addrs()
	}
	at.dial = dialerWithLatency(at.addrs, c.latency)
	return at
}

// stopServers stops those that were started for one cell.
func (s *session) stopServers() {
	for _, stop := range s.stops {
		stop()
	}
	s.stops = nil
}

func (at site) isCluster() bool { return at.deployment <= clusterWithTLS }

// options returns what go-redis and redisbatch need to reach the servers.
func (at site) options() *redis.UniversalOptions {
	opts := &redis.UniversalOptions{Addrs: at.addrs, Dialer: at.dial, IsClusterMode: at.isCluster()}
	switch at.deployment {
	case clusterWithTLS:
		opts.Dialer, opts.TLSConfig = nil, at.tls
	case behindSentinel:
		opts.Addrs, opts.MasterName = at.sentinels, realcluster.MasterName
	case plainCluster, singleServer:
	}
	return opts
}
