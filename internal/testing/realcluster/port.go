package realcluster

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strconv"
)

// Ports and their bus ports stay below 32768, where the ports of outgoing
// connections begin, so that none of those takes a stopped server's place.
const (
	host      = "127.0.0.1"
	firstPort = 12000
	busOffset = 10000 // fixed before Redis 7
)

// reservePort picks a port that is free, as is its bus port.
//
// The reservation is a UDP socket with the same number. It does not hinder the
// server, keeps other test processes off the port even while the server is
// stopped, and cannot outlive this process.
func reservePort() (port int, reservation io.Closer, err error) {
	for range 1000 {
		port = firstPort + rand.IntN(busOffset)
		reservation, err = net.ListenPacket("udp", net.JoinHostPort(host, strconv.Itoa(port)))
		if err != nil {
			continue
		}
		if isFree(port) && isFree(port+busOffset) {
			return port, reservation, nil
		}
		_ = reservation.Close()
	}
	return 0, nil, errors.Join(errors.New("found no free port"), err)
}

func isFree(port int) bool {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
	return err == nil && listener.Close() == nil
}
