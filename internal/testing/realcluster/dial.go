package realcluster

import (
	"context"
	"net"
)

// Dial opens a plain TCP connection, also to a cluster that speaks TLS. It has the
// signature of go-redis's Dialer option.
func (*Cluster) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, addr)
}
