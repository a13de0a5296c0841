// Command released is a cache process, for a test to build against an earlier
// release. It answers each line of JSON on its input with one on its output.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"reflect"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
)

// A message's Op is "get", "invalidate", "refresh" or "rows" on the way in, and "load" or
// "done" on the way out. Each "load" is answered with "rows".
type message struct {
	Op   string
	Keys []string
	Rows map[string][]byte
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	in, out, ctx := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout), context.Background()
	client, err := redisbatch.New(redis.NewClusterClient(&redis.ClusterOptions{Addrs: os.Args[1:]}), nil)
	check(err)
	cfg := cache.Config[string, []byte]{
		RedisTimeout: time.Minute, LoadTimeout: time.Minute, // the machine may be slow
		Key: func(key string) string { return key }, TTL: time.Hour, NotFoundTTL: time.Hour, Codec: cache.Bytes{},
		OnError: func(_ context.Context, err error) { check(err) },
		Load: func(_ context.Context, keys []string) (map[string][]byte, error) {
			var reply message
			check(out.Encode(message{Op: "load", Keys: keys}))
			err := in.Decode(&reply)
			return reply.Rows, err
		},
	}
	c, err := cache.New(client, cfg)
	check(err)
	if field := reflect.ValueOf(&cfg).Elem().FieldByName("RefreshAfter"); field.IsValid() { // the first release lacks it
		field.SetInt(int64(time.Minute))
	}
	stamping, err := cache.New(client, cfg)
	check(err)
	for request := (message{}); in.Decode(&request) == nil; request = (message{}) {
		reply := message{Op: "done"}
		switch request.Op {
		case "get":
			reply.Rows, err = c.GetMany(ctx, request.Keys)
		case "refresh":
			err = stamping.Refresh(ctx, request.Keys)
		default:
			err = c.Invalidate(ctx, request.Keys...)
		}
		check(err)
		check(out.Encode(reply))
	}
}
