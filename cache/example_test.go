package cache_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/clustertest"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// start returns a Client on an in-process cluster.
func start() (client *redisbatch.Client, stop func()) {
	cluster, err := clustertest.Start(3)
	check(err)
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})
	client, err = redisbatch.New(rdb, nil)
	check(err)
	return client, func() {
		cluster.Close()
		_ = rdb.Close()
	}
}

// newPrices returns a cache in front of table. Negative ids cannot be loaded.
func newPrices(client *redisbatch.Client, table map[int]float64) *cache.Cache[int, float64] {
	prices, err := cache.New(client, cache.Config[int, float64]{
		Key: func(id int) string { return fmt.Sprint("price:", id) },
		TTL: time.Hour,
		Load: func(_ context.Context, ids []int) (map[int]float64, error) {
			fmt.Println("loading", ids)
			rows, failed := map[int]float64{}, cache.RowErrors[int]{}
			for _, id := range ids {
				if price, ok := table[id]; ok {
					rows[id] = price
				} else if id < 0 {
					failed[id] = errors.New("a shard is down")
				}
			}
			return rows, failed
		},
	})
	check(err)
	return prices
}

func ExampleNew() {
	client, stop := start()
	defer stop()

	// Without Load, a cache is a typed get and put.
	names, err := cache.New(client, cache.Config[int, string]{
		Key:   func(id int) string { return fmt.Sprint("name:", id) },
		TTL:   time.Hour,
		Codec: cache.String{},
	})
	check(err)
	defer names.Close()
	check(names.PutMany(context.Background(), map[int]string{1: "one"}))
	fmt.Println(names.GetMany(context.Background(), []int{1, 2}))
	// Output: map[1:one] <nil>
}

func ExampleCache_GetMany() {
	client, stop := start()
	defer stop()
	prices := newPrices(client, map[int]float64{1: 9.5, 2: 20})
	defer prices.Close()

	fmt.Println(prices.GetMany(context.Background(), []int{1, 3}))
	fmt.Println(prices.GetMany(context.Background(), []int{1, 2}))
	// Output:
	// loading [1 3]
	// map[1:9.5] <nil>
	// loading [2]
	// map[1:9.5 2:20] <nil>
}

func ExampleCache_Invalidate() {
	client, stop := start()
	defer stop()
	ctx, table := context.Background(), map[int]float64{1: 9.5}
	prices := newPrices(client, table)
	defer prices.Close()
	fmt.Println(prices.Get(ctx, 1))

	table[1] = 12 // first the source, then the cache
	check(prices.Invalidate(ctx, 1))
	fmt.Println(prices.Get(ctx, 1))
	// Output:
	// loading [1]
	// 9.5 true <nil>
	// loading [1]
	// 12 true <nil>
}

func ExampleCache_Refresh() {
	client, stop := start()
	defer stop()
	prices := newPrices(client, map[int]float64{1: 9.5, 2: 20})
	defer prices.Close()

	check(prices.Refresh(context.Background(), []int{1, 2}))
	fmt.Println(prices.Get(context.Background(), 2))
	// Output:
	// loading [1 2]
	// 20 true <nil>
}

func ExampleKeyErrors() {
	client, stop := start()
	defer stop()
	prices := newPrices(client, map[int]float64{1: 9.5})
	defer prices.Close()

	values, err := prices.GetMany(context.Background(), []int{1, -1})
	if failed, ok := errors.AsType[cache.KeyErrors[int]](err); ok {
		fmt.Println(values, failed[-1])
	}
	// Output:
	// loading [1 -1]
	// map[1:9.5] cache: Load: a shard is down
}
