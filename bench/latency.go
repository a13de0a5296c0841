package main

import (
	"bytes"
	"context"
	"net"
	"sync"
	"time"
)

// dialerWithLatency returns a dialer whose connections deliver each write that
// much later. Writes overlap as on a real link, so a client that multiplexes
// one connection is not held back.
func dialerWithLatency(latency time.Duration) func(ctx context.Context, network, addr string) (net.Conn, error) {
	dial := new(net.Dialer).DialContext
	if latency == 0 {
		return dial
	}
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		link := &slowLink{Conn: conn, latency: latency, packets: make(chan packet, 1024), closed: make(chan struct{})}
		go link.deliver()
		return link, nil
	}
}

type slowLink struct {
	net.Conn
	latency time.Duration
	packets chan packet
	closed  chan struct{}
	once    sync.Once
}

type packet struct {
	due  time.Time
	data []byte
}

func (l *slowLink) Write(p []byte) (int, error) {
	select {
	case l.packets <- packet{time.Now().Add(l.latency), bytes.Clone(p)}:
		return len(p), nil
	case <-l.closed:
		return 0, net.ErrClosed
	}
}

func (l *slowLink) Close() (err error) {
	l.once.Do(func() {
		close(l.closed)
		err = l.Conn.Close()
	})
	return err
}

func (l *slowLink) deliver() {
	for {
		select {
		case p := <-l.packets:
			time.Sleep(time.Until(p.due))
			if _, err := l.Conn.Write(p.data); err != nil {
				_ = l.Close() // the reader reports it
			}
		case <-l.closed:
			return
		}
	}
}
