// Command warm loads a stream of any length into a cluster. It holds one batch
// at a time, shows its progress, and sends again only what is worth it.
//
// A line is a key, a tab and a value, 1 MiB at most. Lines end in LF or CRLF,
// and blank ones are skipped. A file that starts with a byte-order mark is read
// as UTF-8 or UTF-16, and stored as UTF-8; otherwise the bytes are stored as they
// are, quotes and spaces included. Without -in, it makes up lines for keys under
// "redisbatch:warm:".
//
//	cd examples/warm && go run . [-url redis://host:6379] [-in file | -n lines] [-ttl 10m]
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/examples/internal/demo"
)

func main() {
	path := flag.String("in", "", "`file` of lines to load, or - for standard input")
	lines := flag.Int("n", 2_000_000, "how many lines to make up")
	ttl := flag.Duration("ttl", 10*time.Minute, "how long the keys live; 0 for ever")
	demo.Run(func(url string) error {
		client, err := redisbatch.OpenURL(url, nil)
		if err != nil {
			return err
		}
		defer client.Close()
		in, err := open(*path, *lines)
		if err != nil {
			return err
		}
		defer in.Close()
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
		defer stop()
		w := warmer{client: client, out: os.Stdout, ttl: *ttl, backoff: 250 * time.Millisecond}
		return w.warm(ctx, in)
	})
}

func open(path string, lines int) (io.ReadCloser, error) {
	switch path {
	case "-":
		return os.Stdin, nil
	case "":
		r, w := io.Pipe()
		go func() {
			buffered := bufio.NewWriter(w)
			for i := range lines {
				fmt.Fprintf(buffered, "redisbatch:warm:%d\tvalue %d\n", i, i)
			}
			w.CloseWithError(buffered.Flush())
		}()
		return r, nil
	}
	return os.Open(path)
}
