package lane

import "time"

// A rate is so much cost that a node has answered in so much time.
type rate struct{ cost, time float64 }

func (r rate) plus(cost int, took time.Duration) rate {
	return rate{r.cost + float64(cost), r.time + float64(took)}
}

// fade gives the samples so far less weight against later ones.
func (r rate) fade(keep float64) rate { return rate{r.cost * keep, r.time * keep} }

func (r rate) perNanosecond() float64 { return r.cost / r.time }
