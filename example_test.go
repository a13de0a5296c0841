package redisbatch_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
)

// start returns a Client on an in-process cluster of three nodes.
func start(opts *redisbatch.Options) (client *redisbatch.Client, cluster *clustertest.Cluster, stop func()) {
	cluster, err := clustertest.Start(3)
	if err != nil {
		log.Fatal(err)
	}
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})
	if client, err = redisbatch.New(rdb, opts); err != nil {
		log.Fatal(err)
	}
	return client, cluster, func() {
		cluster.Close()
		_ = rdb.Close()
	}
}

func ExampleNew() {
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{"localhost:7000"}})
	defer rdb.Close()

	_, err := redisbatch.New(rdb, nil)
	fmt.Println(err)
	_, err = redisbatch.New(rdb, &redisbatch.Options{ReadFromReplicas: true})
	fmt.Println(err)
	// Output:
	// <nil>
	// redisbatch: Options.ReadFromReplicas needs a *redis.ClusterClient with ReadOnly set
}

func ExampleClient_GetMany() {
	client, _, stop := start(nil)
	defer stop()
	ctx := context.Background()
	if _, err := client.PutMany(ctx, []redisbatch.Item{{Key: "user:1", Value: []byte("one")}}); err != nil {
		log.Fatal(err)
	}

	keys := []string{"user:1", "user:2"}
	results, err := client.GetMany(ctx, keys)
	for i, result := range results {
		fmt.Printf("%s: %v %q\n", keys[i], result.Status, result.Value)
	}
	fmt.Println(err)
	// Output:
	// user:1: OK "one"
	// user:2: NotFound ""
	// <nil>
}

func ExampleClient_PutMany() {
	client, _, stop := start(nil)
	defer stop()

	results, err := client.PutMany(context.Background(), []redisbatch.Item{
		{Key: "a", Value: []byte("for an hour"), TTL: time.Hour},
		{Key: "b", Value: []byte("for good")},
		{Key: "c", TTL: -time.Second},
	})
	fmt.Println(results[0].Status, results[1].Status, results[2].Status)
	fmt.Println(err)
	// Output:
	// OK OK Failed
	// redisbatch: of 3 items, 1 failed and 0 unknown: invalid item: negative TTL
}

func ExampleClient_DeleteMany() {
	client, _, stop := start(nil)
	defer stop()
	ctx := context.Background()
	if _, err := client.PutMany(ctx, []redisbatch.Item{{Key: "a"}}); err != nil {
		log.Fatal(err)
	}

	results, err := client.DeleteMany(ctx, []string{"a", "b"})
	fmt.Println(results[0].Status, results[1].Status, err)
	// Output: OK NotFound <nil>
}

func ExampleClient_Do() {
	client, _, stop := start(nil)
	defer stop()

	mine, theirs := []byte("mine"), []byte("theirs")
	results, err := client.Do(context.Background(), []redisbatch.Op{
		redisbatch.PutIfAbsent("lock", mine, time.Minute),
		redisbatch.PutIfAbsent("lock", theirs, time.Minute),
		redisbatch.GetWithTTL("lock"),
		redisbatch.DeleteIfEqual("lock", mine),
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(results[0].Status, results[1].Status, string(results[2].Value), results[2].TTL, results[3].Status)
	// Output: OK Conflict mine 1m0s OK
}

func ExampleRetryable() {
	client, cluster, stop := start(nil)
	defer stop()
	keys := []string{"a", "b", "c"} // on three different nodes
	if _, err := client.GetMany(context.Background(), keys); err != nil {
		log.Fatal(err)
	}
	if err := cluster.Freeze(cluster.NodeOf("b")); err != nil {
		log.Fatal(err)
	}

	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	results, err := client.PutMany(ctx, []redisbatch.Item{{Key: "a"}, {Key: "b"}, {Key: "c", TTL: -1}})
	for i, result := range results {
		fmt.Println(keys[i], result.Status, redisbatch.Retryable(result.Err))
	}
	fmt.Println(errors.Is(err, context.DeadlineExceeded))
	// Output:
	// a OK false
	// b Unknown true
	// c Failed false
	// true
}

func ExampleHooks() {
	client, _, stop := start(&redisbatch.Options{Hooks: redisbatch.Hooks{
		CallEnd: func(_ context.Context, info redisbatch.CallEndInfo) {
			fmt.Printf("%s: %+v\n", info.Method, info.Statuses)
		},
	}})
	defer stop()

	_, _ = client.GetMany(context.Background(), []string{"a", "b"})
	// Output: GetMany: {OK:0 NotFound:2 Conflict:0 Failed:0 Unknown:0}
}

func ExampleSlot() {
	fmt.Println(redisbatch.Slot("bar"), redisbatch.Slot("foo{bar}"))
	// Output: 5061 5061
}

func ExampleSpreadTags() {
	tags, err := redisbatch.SpreadTags("app:%d", 64)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(tags.Key("user:1"))
	// Output: {app:143}user:1
}

func ExampleMineTags() {
	tags, err := redisbatch.MineTags("app:%d", 2, [][]redisbatch.SlotRange{
		{{Start: 0, End: 8191}},
		{{Start: 8192, End: 16383}},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(tags.Tags())
	// Output: [app:0 app:1 app:2 app:3]
}

func ExampleClient_MineTags() {
	client, cluster, stop := start(nil)
	defer stop()

	tags, err := client.MineTags(context.Background(), "app:%d", 1)
	if err != nil {
		log.Fatal(err)
	}
	for _, tag := range tags.Tags() { // save these: a resize would change them
		fmt.Println(tag, "is on node", cluster.NodeOf(tag))
	}
	// Output:
	// app:0 is on node 2
	// app:1 is on node 1
	// app:3 is on node 0
}

func ExampleNewTagSet() {
	tags, err := redisbatch.NewTagSet([]string{"app:0", "app:1", "app:2"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(tags.Key("user:1"))
	// Output: {app:1}user:1
}
