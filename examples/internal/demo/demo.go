// Package demo gives the examples a cluster to talk to.
package demo

import (
	"flag"
	"log"

	"github.com/redisbatch/redisbatch/clustertest"
)

// Run parses the flags, and calls run with the URL that -url gives, or else with
// that of an in-process cluster. It exits if run fails.
func Run(run func(url string) error) {
	log.SetFlags(0)
	url := flag.String("url", "", "`URL` of a real cluster or server, such as redis://host:6379; by default a cluster is started in this process")
	flag.Parse()
	if err := connect(*url, run); err != nil {
		log.Fatal(err)
	}
}

func connect(url string, run func(url string) error) error {
	if url == "" {
		cluster, err := clustertest.Start(3)
		if err != nil {
			return err
		}
		defer cluster.Close()
		url = "redis://" + cluster.Addrs()[0]
	}
	return run(url)
}
