// Command ratelimit decides on bursts of requests from thousands of tenants, with
// one call for each burst. Its counters are under "redisbatch:ratelimit:", and
// expire with their window.
//
//	go run ./examples/ratelimit [-url redis://host:6379]
package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/examples/internal/demo"
)

const tenants, bursts, requestsInBurst = 5000, 5, 20_000

func main() { demo.Run(run) }

func run(url string) error {
	client, err := redisbatch.OpenURL(url, nil)
	if err != nil {
		return err
	}
	defer client.Close()
	l := limiter{client: client, limit: 15, window: time.Minute}
	for burst := range bursts {
		requests := make([]string, requestsInBurst)
		for i := range requests {
			requests[i] = fmt.Sprint("tenant", rand.IntN(tenants))
		}
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		verdicts, err := l.decide(ctx, requests)
		cancel()
		counts := map[verdict]int{}
		for _, v := range verdicts {
			counts[v]++
		}
		fmt.Printf("burst %d: %d allowed, %d denied, %d undecided\n", burst+1, counts[allowed], counts[denied], counts[undecided])
		if err != nil {
			return err
		}
	}
	return nil
}
