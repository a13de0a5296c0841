// Command quickstart writes, reads and deletes a few thousand keys, all under
// the prefix "redisbatch:quickstart:".
//
//	go run ./examples/quickstart [-url redis://host:6379]
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/examples/internal/demo"
)

func main() {
	demo.Run(func(url string) error { return run(os.Stdout, url) })
}

func run(out io.Writer, url string) error {
	exchanges := 0
	client, err := redisbatch.OpenURL(url, &redisbatch.Options{Hooks: redisbatch.Hooks{
		Exchange: func(context.Context, redisbatch.ExchangeInfo) { exchanges++ },
	}})
	if err != nil {
		return err
	}
	defer client.Close()
	report := func(call string, results []redisbatch.Result) {
		statuses := map[redisbatch.Status]int{}
		for _, result := range results {
			statuses[result.Status]++
		}
		fmt.Fprintf(out, "%-10s %d items, %d exchanges:", call, len(results), exchanges)
		for _, status := range []redisbatch.Status{redisbatch.OK, redisbatch.NotFound, redisbatch.Failed, redisbatch.Unknown} {
			if statuses[status] > 0 {
				fmt.Fprintf(out, " %d %v", statuses[status], status)
			}
		}
		fmt.Fprintln(out)
		exchanges = 0
	}

	// The last 500 keys are never written.
	keys, items := make([]string, 3000), make([]redisbatch.Item, 2500)
	for i := range keys {
		keys[i] = fmt.Sprint("redisbatch:quickstart:", i)
	}
	for i := range items {
		items[i] = redisbatch.Item{Key: keys[i], Value: fmt.Append(nil, "value ", i), TTL: time.Minute}
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()

	results, err := client.PutMany(ctx, items)
	if report("PutMany", results); err != nil {
		return err
	}
	results, err = client.GetMany(ctx, keys)
	if report("GetMany", results); err != nil {
		return err
	}
	fmt.Fprintf(out, "           %s is %q\n", keys[42], results[42].Value)
	results, err = client.DeleteMany(ctx, keys)
	report("DeleteMany", results)
	return err
}
