package realcluster

import (
	"errors"
	"fmt"
	"regexp"
	"time"
)

// nodeTimeout is the servers' default, so that a node that a busy machine holds up
// is not taken for a failed one.
const nodeTimeout = 15 * time.Second

// AwaitFailure has the responsive nodes give up a stopped or frozen one soon, and
// waits until they have and serve the cluster. For a primary that has a replica, use
// AwaitFailover.
func (c *Cluster) AwaitFailure(index int) error {
	sick, err := c.node(index)
	if err != nil {
		return err
	}
	failed := regexp.MustCompile(`(?m)^` + sick.id + ` \S+ \S+,fail[ ,]`)
	check := func() error {
		return await("the node to be given up", func() error {
			return each(c.responsiveNodes(), func(n *node) error {
				text, err := n.nodesText()
				if err == nil && !failed.MatchString(text) {
					err = fmt.Errorf("%s has not flagged it", n.Addr())
				}
				return errors.Join(err, n.checkServing())
			})
		})
	}
	return c.hastily(500*time.Millisecond, check)
}

// AwaitFailover has the responsive nodes give up the stopped or frozen primary of a
// replica soon, and is then like AwaitPromotion.
func (c *Cluster) AwaitFailover(replica int) error {
	return c.hastily(time.Second, func() error { return c.AwaitPromotion(replica) })
}

// hastily runs wait under a short node timeout, and then again under the usual one.
// Under the short one the cluster may go down at any moment, because the nodes also
// give up a healthy one that is slow.
func (c *Cluster) hastily(short time.Duration, wait func() error) error {
	for _, timeout := range []time.Duration{short, nodeTimeout} {
		err := each(c.responsiveNodes(), func(n *node) error {
			return n.do("CONFIG", "SET", "cluster-node-timeout", timeout.Milliseconds())
		})
		if err == nil {
			err = wait()
		}
		if err != nil {
			return err
		}
	}
	return nil
}
