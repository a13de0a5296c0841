package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/golang/geo/s1"
	"github.com/golang/geo/s2"
)

// A route joins two S2 cells. Snapping to cells is what lets one estimate serve
// many couriers. H3 cells would work the same way, but need cgo.
type route struct {
	origin, destination s2.CellID
	level               int
}

// routeBetween uses cells about 550 m wide for a short trip, and twice that for
// a long one, where the error matters less.
func routeBetween(from, to s2.LatLng) route {
	level := 14
	if metres(from.Distance(to)) > 2000 {
		level = 13
	}
	return route{s2.CellIDFromLatLng(from).Parent(level), s2.CellIDFromLatLng(to).Parent(level), level}
}

func (r route) String() string {
	return fmt.Sprintf("%d:%s:%s", r.level, r.origin.ToToken(), r.destination.ToToken())
}

func metres(a s1.Angle) float64 { return a.Radians() * 6_371_000 }

// simulatedEngine stands in for a routing service: a call takes 30 ms, and
// 100 µs for each route. Couriers ride at 5 m/s on roads that add a third.
func simulatedEngine(ctx context.Context, routes []route) (map[route]time.Duration, error) {
	select {
	case <-time.After(30*time.Millisecond + time.Duration(len(routes))*100*time.Microsecond):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	times := make(map[route]time.Duration, len(routes))
	for _, r := range routes {
		seconds := 60 + metres(r.origin.LatLng().Distance(r.destination.LatLng()))*4/3/5
		times[r] = time.Duration(seconds) * time.Second
	}
	return times, nil
}

// secondsCodec stores whole seconds as a varint: two bytes for a trip of up to four hours.
type secondsCodec struct{}

func (secondsCodec) Marshal(d time.Duration) ([]byte, error) {
	return binary.AppendUvarint(nil, uint64(d/time.Second)), nil
}

func (secondsCodec) Unmarshal(data []byte) (time.Duration, error) {
	seconds, n := binary.Uvarint(data)
	if n <= 0 || n != len(data) {
		return 0, errors.New("not a varint")
	}
	return time.Duration(seconds) * time.Second, nil
}
