package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestItPrintsRequestsBesideQueries(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(&out, "redis://"+clustertest.Run(t, 3).Addrs()[0]))
	rows := regexp.MustCompile(`(?m)^(.*, \w+) +200 +190 +(\d+) `).FindAllStringSubmatch(out.String(), -1)
	require.Len(t, rows, 4, out.String())
	assert.Equal(t, []string{"one query each, cold", "200"}, rows[0][1:])
	assert.Equal(t, "MergeLoads, cold", rows[2][1])
	assert.Equal(t, []string{"MergeLoads, warm", "0"}, rows[3][1:])
}

// How many requests merge depends on time, so this runs in virtual time.
func TestABurstOfRequestsCostsNineQueries(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		users, err := newUserCache(way.On(t, cluster, nil).Client, true)
		require.NoError(t, err)
		defer users.Close()
		handler := newHandler(users)
		var clients sync.WaitGroup
		for id := 1; id <= requests; id++ {
			clients.Go(func() {
				response := httptest.NewRecorder()
				handler.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, fmt.Sprint("/users/", id), nil))
				if id > lastUser {
					assert.Equal(t, http.StatusNotFound, response.Code)
				} else {
					assert.JSONEq(t, fmt.Sprintf(`{"id": %d, "name": "User %[1]d"}`, id), response.Body.String())
				}
			})
		}
		clients.Wait()
		assert.EqualValues(t, 9, users.Stats().Loads)
	})
}
