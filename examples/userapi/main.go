// Command userapi serves one user in each HTTP request, from a cache in front of a slow
// database. It sends itself a burst of requests on a cold cache, without MergeLoads and
// with it, and prints how many queries they cost. Its keys start with "redisbatch:userapi:".
//
//	go run ./examples/userapi [-url redis://host:6379]
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/examples/internal/demo"
)

const (
	requests  = 200
	lastUser  = 190 // Later ids do not exist.
	queryTime = 50 * time.Millisecond
)

type user struct {
	ID   int    `json:"id"`
	Name string `json:"name"`
}

// queryUsers stands for SELECT ... WHERE id = ANY($1).
func queryUsers(ctx context.Context, ids []int) (map[int]user, error) {
	select {
	case <-time.After(queryTime):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	users := map[int]user{}
	for _, id := range ids {
		if id <= lastUser {
			users[id] = user{ID: id, Name: "User " + strconv.Itoa(id)}
		}
	}
	return users, nil
}

func newUserCache(client *redisbatch.Client, merge bool) (*cache.Cache[int, user], error) {
	return cache.New(client, cache.Config[int, user]{
		Key:                func(id int) string { return "redisbatch:userapi:" + strconv.Itoa(id) },
		TTL:                time.Minute,
		NotFoundTTL:        10 * time.Second,
		Load:               queryUsers,
		MergeLoads:         merge,
		MaxConcurrentLoads: 8, // the size of the database's pool
	})
}

func newHandler(users *cache.Cache[int, user]) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /users/{id}", func(w http.ResponseWriter, r *http.Request) {
		id, err := strconv.Atoi(r.PathValue("id"))
		if err != nil {
			http.Error(w, "the id must be a number", http.StatusBadRequest)
			return
		}
		switch u, found, err := users.Get(r.Context(), id); {
		case err != nil:
			http.Error(w, "try again later", http.StatusServiceUnavailable)
		case !found:
			http.NotFound(w, r)
		default:
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(u) // It fails only if the client has gone.
		}
	})
	return mux
}

func main() {
	demo.Run(func(url string) error { return run(os.Stdout, url) })
}

func run(out io.Writer, url string) error {
	client, err := redisbatch.OpenURL(url, nil)
	if err != nil {
		return err
	}
	defer client.Close()
	fmt.Fprintf(out, "%-20s %8s %6s %8s %8s\n", "", "requests", "found", "queries", "time")
	if err := show(out, client, "one query each", false); err != nil {
		return err
	}
	return show(out, client, "MergeLoads", true)
}

// show prints a burst on a cold cache, and the same again.
func show(out io.Writer, client *redisbatch.Client, name string, merge bool) error {
	users, err := newUserCache(client, merge)
	if err != nil {
		return err
	}
	defer users.Close()
	ids := make([]int, requests)
	for i := range ids {
		ids[i] = i + 1
	}
	if err := users.Invalidate(context.Background(), ids...); err != nil {
		return err
	}
	server := httptest.NewServer(newHandler(users))
	defer server.Close()
	for _, state := range []string{"cold", "warm"} {
		start, before := time.Now(), users.Stats().Loads
		found, err := burst(server, ids)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "%-20s %8d %6d %8d %8v\n", name+", "+state, len(ids), found, users.Stats().Loads-before, time.Since(start).Round(time.Millisecond))
	}
	return nil
}

// burst asks for all of ids at once, and returns how many exist.
func burst(server *httptest.Server, ids []int) (found int, err error) {
	statuses := make([]int, len(ids))
	errs := make([]error, len(ids))
	var clients sync.WaitGroup
	for i, id := range ids {
		clients.Go(func() { statuses[i], errs[i] = get(server, id) })
	}
	clients.Wait()
	for _, status := range statuses {
		if status == http.StatusOK {
			found++
		}
	}
	return found, errors.Join(errs...)
}

func get(server *httptest.Server, id int) (status int, err error) {
	response, err := server.Client().Get(server.URL + "/users/" + strconv.Itoa(id))
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusNotFound {
		return 0, errors.New(response.Status)
	}
	return response.StatusCode, nil
}
