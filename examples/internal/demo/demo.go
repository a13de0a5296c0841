// Package demo gives the examples a cluster to talk to.
package demo

import (
	"flag"
	"log"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/clustertest"
)

// Main parses the flags, and calls run with a client on the cluster that -addrs
// names, or else on an in-process one. It exits if run fails.
func Main(run func(rdb *redis.ClusterClient) error) {
	log.SetFlags(0)
	addrs := flag.String("addrs", "", "`host:port,...` of a real cluster; by default one is started in this process")
	flag.Parse()
	if err := connect(*addrs, run); err != nil {
		log.Fatal(err)
	}
}

func connect(addrs string, run func(rdb *redis.ClusterClient) error) error {
	seeds := strings.Split(addrs, ",")
	if addrs == "" {
		cluster, err := clustertest.Start(3)
		if err != nil {
			return err
		}
		defer cluster.Close()
		seeds = cluster.Addrs()
	}
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: seeds})
	defer rdb.Close()
	return run(rdb)
}
