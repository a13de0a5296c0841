package main

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/golang/geo/s2"
)

// A city is simulated, and the same in every run.
type city struct {
	random                *rand.Rand
	couriers, restaurants []s2.LatLng
}

func newCity() *city {
	c := &city{random: rand.New(rand.NewPCG(1, 2))}
	centre := s2.LatLngFromDegrees(52.52, 13.40)
	for range 120 {
		c.couriers = append(c.couriers, c.near(centre, 0.05))
	}
	for range 50 {
		c.restaurants = append(c.restaurants, c.near(centre, 0.05))
	}
	return c
}

func (c *city) near(p s2.LatLng, degrees float64) s2.LatLng {
	offset := func() float64 { return (2*c.random.Float64() - 1) * degrees }
	return s2.LatLngFromDegrees(p.Lat.Degrees()+offset(), p.Lng.Degrees()+offset())
}

// moveCouriers moves each by up to about 300 m.
func (c *city) moveCouriers() {
	for i, courier := range c.couriers {
		c.couriers[i] = c.near(courier, 0.003)
	}
}

// routes returns the route from every courier to every restaurant.
func (c *city) routes() []route {
	var routes []route
	for _, restaurant := range c.restaurants {
		for _, courier := range c.couriers {
			routes = append(routes, routeBetween(courier, restaurant))
		}
	}
	return routes
}

// meanPickup averages the nearest courier's travel time over the restaurants.
func (c *city) meanPickup(times map[route]time.Duration) (mean time.Duration) {
	for candidates := range slices.Chunk(c.routes(), len(c.couriers)) {
		nearest := slices.MinFunc(candidates, func(a, b route) int { return int((times[a] - times[b]) / time.Second) })
		mean += times[nearest] / time.Duration(len(c.restaurants))
	}
	return mean
}
