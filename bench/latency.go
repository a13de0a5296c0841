package main

import (
	"context"
	"net"
	"time"

	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
)

// dialerWithLatency returns a dialer that puts addrs a round trip away. Writes
// overlap as on a real link, so a client that multiplexes one connection is not
// held back.
func dialerWithLatency(addrs []string, roundTrip time.Duration) func(ctx context.Context, network, addr string) (net.Conn, error) {
	if roundTrip == 0 {
		return new(net.Dialer).DialContext
	}
	far := new(faultnet.Dialer)
	for _, addr := range addrs {
		far.SetSendDelay(addr, roundTrip)
	}
	return far.Dial
}
