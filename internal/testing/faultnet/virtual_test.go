package faultnet_test

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
)

func TestLatencyPassesInVirtualTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, server := net.Pipe()
		go func() { _, _ = io.Copy(server, server) }()
		d := faultnet.Dialer{Base: func(context.Context, string, string) (net.Conn, error) { return client, nil }}
		conn := dial(t, &d, "node:1")
		d.SetLatency("node:1", time.Hour)
		start := time.Now()
		require.NoError(t, roundTrip(conn))
		assert.Equal(t, time.Hour, time.Since(start))
	})
}
