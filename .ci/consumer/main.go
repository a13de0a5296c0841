// Command consumer is a small importer, which .ci/consume builds outside the checkout.
package main

import (
	"context"
	"fmt"
	"log"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/clustertest"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func main() {
	cluster := must(clustertest.Start(3))
	defer cluster.Close()
	client := must(redisbatch.New(redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()}), nil))
	typed := must(cache.New(client, cache.Config[string, int]{Key: strings.ToLower, TTL: time.Minute}))
	defer typed.Close()

	ctx := context.Background()
	must(client.PutMany(ctx, []redisbatch.Item{{Key: "a", Value: []byte("1")}, {Key: "b", Value: []byte("2")}}))
	if got := fmt.Sprint(must(typed.GetMany(ctx, []string{"A", "B", "C"}))); got != "map[A:1 B:2]" {
		log.Fatal("read back ", got)
	}
	fmt.Println("the consumer read back what it wrote")
}
