package clustertest

import "strings"

// CommandCount returns how many times a node has run the command with this
// name, in any case. As in INFO commandstats, commands inside transactions and
// scripts count, and those that were redirected or refused do not.
// It panics if there is no such node.
func (c *Cluster) CommandCount(node int, name string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.mustNode(node).commands[strings.ToUpper(name)]
}

// ErrorCount returns how many commands a node has answered with an error whose
// first word is code, such as "MOVED" or "CROSSSLOT". It panics if there is no
// such node.
func (c *Cluster) ErrorCount(node int, code string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.mustNode(node).errors[strings.ToUpper(code)]
}

// ResetCounts sets every node's command and error counts to zero.
func (c *Cluster) ResetCounts() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range c.nodes {
		clear(n.commands)
		clear(n.errors)
	}
}

// mustNode panics on a bad index, because a count of zero would let a mistaken
// test pass.
func (c *Cluster) mustNode(index int) *node {
	if err := c.checkNode(index); err != nil {
		panic("clustertest: " + err.Error())
	}
	return c.nodes[index]
}
