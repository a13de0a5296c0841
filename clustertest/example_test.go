package clustertest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/redis/go-redis/v9"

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
