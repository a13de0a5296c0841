package clustertest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
)

// A client follows a key whose slot has moved. In a test, use Run instead of
// Start and Close.
func Example() {
	cluster, err := clustertest.Start(3)
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})
	defer func() { _ = rdb.Close() }()

	ctx := context.Background()
	rdb.Set(ctx, "greeting", "hello", 0)
	from := cluster.NodeOf("greeting")
	slot := rdb.ClusterKeySlot(ctx, "greeting").Val()
	if err := cluster.MoveSlot(int(slot), (from+1)%3); err != nil {
		log.Fatal(err)
	}

	fmt.Println(rdb.Get(ctx, "greeting").Val())
	fmt.Println("redirects:", cluster.ErrorCount(from, "MOVED"))
	// Output:
	// hello
	// redirects: 1
}

// A test waits out a timeout of half a minute against a frozen node. That takes a
// few milliseconds, and the result is exact however busy the machine is.
func ExampleNetwork() {
	t := new(testing.T) // A test passes its own.
	synctest.Test(t, func(t *testing.T) {
		cluster := new(clustertest.Network).Run(t, 3)
		client, err := redisbatch.Open(&redis.ClusterOptions{Addrs: cluster.Addrs(), Dialer: cluster.Dial, ReadTimeout: time.Minute}, nil)
		if err != nil {
			t.Fatal(err)
		}
		defer client.Close()
		keys := []string{"a", "b"} // on two nodes
		if _, err := client.GetMany(t.Context(), keys); err != nil {
			t.Fatal(err)
		}
		if err := cluster.Freeze(cluster.NodeOf("b")); err != nil {
			t.Fatal(err)
		}

		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		results, err := client.PutMany(ctx, []redisbatch.Item{{Key: "a"}, {Key: "b"}})
		fmt.Println(results[0].Status, results[1].Status, errors.Is(err, context.DeadlineExceeded), time.Since(start))
	})
	// Output: OK Unknown true 30s
}
