// Command jobqueue is a small service: workers on a job queue made of three scripts,
// a readiness handler, and an orderly shutdown. It queues some jobs, and stops when
// it has done that many or is interrupted. Its keys start with "{redisbatch:jobqueue}".
//
//	go run ./examples/jobqueue [-url redis://host:6379] [-jobs 1000] [-listen host:port]
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/examples/internal/demo"
)

const workers = 8

func main() {
	jobs := flag.Int("jobs", 1000, "how many jobs to queue and do; with 0 it works until it is interrupted")
	listen := flag.String("listen", "127.0.0.1:0", "`address` at which to serve /readyz")
	demo.Run(func(url string) error {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		listener, err := net.Listen("tcp", *listen)
		if err != nil {
			return err
		}
		defer listener.Close()
		return run(ctx, os.Stdout, url, listener, *jobs)
	})
}

// run serves until ctx ends. It stops in the reverse of the order in which it starts:
// readiness, the workers, the HTTP server, and last the Client that they all use.
func run(ctx context.Context, out io.Writer, url string, listener net.Listener, jobs int) error {
	client, err := redisbatch.OpenURL(url, nil)
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	mux := http.NewServeMux()
	mux.Handle("GET /readyz", readiness(ctx, client))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Second}
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	defer server.Close()
	fmt.Fprintf(out, "readiness is at http://%s/readyz\n", listener.Addr())

	q := newQueue(client, "redisbatch:jobqueue", time.Minute)
	var queued []job
	for i := range jobs {
		queued = append(queued, job{rand.Text(), fmt.Sprint("send newsletter ", i)})
	}
	if err := q.add(ctx, queued); err != nil {
		return err
	}
	var done atomic.Int64
	var working sync.WaitGroup
	for range workers {
		working.Go(func() {
			q.work(ctx, func(job) {
				time.Sleep(time.Millisecond) // The job's real work goes here.
				if done.Add(1) == int64(jobs) {
					stop()
				}
			}, func(err error) { log.Print(err) })
		})
	}
	working.Wait()
	fmt.Fprintf(out, "%d jobs queued, %d done\n", jobs, done.Load())

	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	if err := server.Shutdown(grace); err != nil {
		return err
	}
	if err := <-served; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// readiness answers 200 while serving has not ended and every primary answers.
func readiness(serving context.Context, client *redisbatch.Client) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), 500*time.Millisecond)
		defer cancel()
		if serving.Err() != nil {
			http.Error(w, "shutting down", http.StatusServiceUnavailable)
		} else if err := client.Ping(ctx); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	}
}
