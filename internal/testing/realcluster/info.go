package realcluster

import (
	"context"
	"strconv"
	"strings"
)

// CommandCount returns how many times a node has run the command with this
// name, in any case, by INFO commandstats. It returns -1 if the node cannot
// answer, and panics if there is no such node.
func (c *Cluster) CommandCount(node int, name string) int {
	return c.mustNode(node).count("commandstats", "cmdstat_"+name)
}

// ErrorCount is CommandCount for the error replies whose first word is code.
func (c *Cluster) ErrorCount(node int, code string) int {
	return c.mustNode(node).count("errorstats", "errorstat_"+code)
}

// ResetCounts sets the counts of every responsive node to zero. It panics if
// one refuses, since every later count would be wrong.
func (c *Cluster) ResetCounts() {
	if err := c.resetCounts(); err != nil {
		panic(err)
	}
}

func (c *Cluster) resetCounts() error {
	return each(c.responsiveNodes(), func(n *node) error { return n.do("CONFIG", "RESETSTAT") })
}

// count sums the first figure of a field and of its subcommands, as in
//
//	cmdstat_cluster|slots:calls=2,usec=40
func (s *Server) count(section, field string) int {
	if !s.responsive() {
		return -1
	}
	fields, err := s.info(section)
	if err != nil {
		return -1
	}
	total := 0
	for name, value := range fields {
		if parent, _, _ := strings.Cut(name, "|"); strings.EqualFold(parent, field) {
			first, _, _ := strings.Cut(value, ",")
			_, figure, _ := strings.Cut(first, "=")
			n, err := strconv.Atoi(figure)
			if err != nil {
				return -1
			}
			total += n
		}
	}
	return total
}

func (s *Server) info(section string) (map[string]string, error) {
	text, err := s.admin.Info(context.Background(), section).Result()
	fields := map[string]string{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			fields[name] = value
		}
	}
	return fields, err
}
