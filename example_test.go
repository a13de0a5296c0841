package redisbatch_test

import (
	"context"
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
	if client, err = redisbatch.Open(&redis.ClusterOptions{Addrs: cluster.Addrs()}, opts); err != nil {
		log.Fatal(err)
	}
	return client, cluster, func() {
		_ = client.Close()
		cluster.Close()
	}
}

func ExampleOpen() {
	cluster, err := clustertest.Start(3) // stands in for real servers
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	client, err := redisbatch.Open(&redis.ClusterOptions{Addrs: cluster.Addrs()}, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	results, err := client.GetMany(context.Background(), []string{"user:1"})
	fmt.Println(results[0].Status, err)
	// Output: NotFound <nil>
}

func ExampleOpenURL() {
	cluster, err := clustertest.Start(3) // stands in for real servers
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	// One node of a cluster will do, and so will a single server.
	client, err := redisbatch.OpenURL("redis://"+cluster.Addrs()[0]+"?read_timeout=2s", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	fmt.Println(client.Ping(context.Background()))
	// Output: <nil>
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

func ExampleClient_DoOne() {
	client, _, stop := start(nil)
	defer stop()

	result := client.DoOne(context.Background(), redisbatch.PutIfAbsent("lock", []byte("mine"), time.Minute))
	fmt.Println(result.Status, result.Err)
	// Output: OK <nil>
}

func ExampleExists() {
	client, _, stop := start(nil)
	defer stop()

	results, err := client.Do(context.Background(), []redisbatch.Op{
		redisbatch.Command("SADD", "tags", "red"),
		redisbatch.Exists("tags"),
		redisbatch.Exists("other"),
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(results[1].Status, results[2].Status)
	// Output: OK NotFound
}

func ExampleGetAndExpire() {
	client, _, stop := start(nil)
	defer stop()

	results, err := client.Do(context.Background(), []redisbatch.Op{
		redisbatch.Put("session", []byte("cart"), time.Minute),
		redisbatch.GetAndExpire("session", time.Hour),
		redisbatch.GetWithTTL("session"),
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(results[1].Value), results[2].TTL)
	// Output: cart 1h0m0s
}

func ExampleIncrement() {
	client, _, stop := start(nil)
	defer stop()

	// The first increment starts the minute, and later ones leave it running.
	results, err := client.Do(context.Background(), []redisbatch.Op{
		redisbatch.Increment("requests", 1, time.Minute),
		redisbatch.Increment("requests", 4, time.Minute),
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(results[1].Reply.Int())
	// Output: 5 <nil>
}

func ExampleCommand() {
	client, _, stop := start(nil)
	defer stop()

	results, err := client.Do(context.Background(), []redisbatch.Op{
		redisbatch.Command("HSET", "user:1", "plan", "free", "visits", 3),
		redisbatch.Command("HMGET", "user:1", "plan", "city", "visits"),
	})
	if err != nil {
		log.Fatal(err)
	}
	fields := results[1].Reply.List()
	fmt.Println(string(fields[0].Bytes()), fields[1].Bytes() == nil)
	fmt.Println(fields[2].Int())
	// Output:
	// free true
	// 3 <nil>
}

func ExampleScript() {
	client, _, stop := start(nil)
	defer stop()

	const keepHighest = `
		local best = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), tonumber(ARGV[1]))
		redis.call('SET', KEYS[1], best)
		return best`
	results, err := client.Do(context.Background(), []redisbatch.Op{
		redisbatch.Script(keepHighest, "score", 7),
		redisbatch.Script(keepHighest, "score", 5),
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(results[1].Reply.Int())
	// Output: 7 <nil>
}

func ExampleEval() {
	client, _, stop := start(nil)
	defer stop()
	ctx := context.Background()

	// The script names every key that it touches in KEYS. Their hash tag puts them in one slot.
	const enqueue = `
		if redis.call('SADD', KEYS[1], ARGV[1]) == 0 then return 0 end
		return redis.call('RPUSH', KEYS[2], ARGV[1])`
	keys := []string{"{jobs}:seen", "{jobs}:waiting"}
	results, err := client.Do(ctx, []redisbatch.Op{
		redisbatch.Eval(enqueue, keys, "resize"),
		redisbatch.Eval(enqueue, keys, "resize"),
		redisbatch.Eval(enqueue, keys, "upload"),
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, result := range results {
		fmt.Println(result.Reply.Int())
	}
	// Output:
	// 1 <nil>
	// 0 <nil>
	// 2 <nil>
}

func ExampleClient_Scan() {
	client, _, stop := start(nil)
	defer stop()
	ctx := context.Background()
	if _, err := client.PutMany(ctx, []redisbatch.Item{{Key: "user:1"}, {Key: "user:2"}, {Key: "order:1"}}); err != nil {
		log.Fatal(err)
	}

	users := map[string]bool{} // A key may come twice.
	for keys, err := range client.Scan(ctx, redisbatch.ScanOptions{Match: "user:*"}) {
		if err != nil {
			log.Fatal(err)
		}
		for _, key := range keys {
			users[key] = true
		}
	}
	fmt.Println(users)
	// Output: map[user:1:true user:2:true]
}

func ExampleAtomic() {
	client, _, stop := start(nil)
	defer stop()

	// The hash never exists without its expiry.
	results, err := client.Do(context.Background(), []redisbatch.Op{
		redisbatch.Atomic(
			redisbatch.Command("HSET", "user:1", "plan", "free", "visits", 3),
			redisbatch.Expire("user:1", time.Hour),
		),
	})
	if err != nil {
		log.Fatal(err)
	}
	parts := results[0].Parts()
	fmt.Println(results[0].Status, string(parts[0].Reply.Bytes()), parts[1].Status)
	// Output: OK 2 OK
}

func ExampleRetryable() {
	client, cluster, stop := start(nil)
	defer stop()
	keys := []string{"a", "b", "c"} // on three different nodes
	if err := cluster.LoseReplies(cluster.NodeOf("b"), 1); err != nil {
		log.Fatal(err)
	}

	results, err := client.PutMany(context.Background(), []redisbatch.Item{{Key: "a"}, {Key: "b"}, {Key: "c", TTL: -1}})
	for i, result := range results {
		fmt.Println(keys[i], result.Status, redisbatch.Retryable(result.Err))
	}
	fmt.Println(redisbatch.Retryable(err))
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

func ExampleJoinHooks() {
	logging := redisbatch.Hooks{CallEnd: func(_ context.Context, info redisbatch.CallEndInfo) { fmt.Println(info.Method, info.Err) }}
	pipelines := 0
	counting := redisbatch.Hooks{Exchange: func(context.Context, redisbatch.ExchangeInfo) { pipelines++ }}
	client, _, stop := start(&redisbatch.Options{Hooks: redisbatch.JoinHooks(logging, counting)})
	defer stop()

	_, _ = client.GetMany(context.Background(), []string{"a", "b", "c"})
	fmt.Println(pipelines, "pipelines")
	// Output:
	// GetMany <nil>
	// 3 pipelines
}

func ExampleClient_Track() {
	client, _, stop := start(nil)
	defer stop()

	changed := make(chan string, 1)
	tracker, err := client.Track(redisbatch.TrackOptions{
		Prefix:   "user:",
		OnChange: func(keys []string) { changed <- keys[0] }, // a cache would drop its copies here
	})
	if err != nil {
		log.Fatal(err)
	}
	defer tracker.Close()
	for !tracker.Watch("user:1").Valid(time.Now()) { // until then, a cache would keep no copy
		time.Sleep(time.Millisecond)
	}

	if _, err := client.PutMany(context.Background(), []redisbatch.Item{{Key: "user:1", Value: []byte("Ada")}}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(<-changed)
	// Output: user:1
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
