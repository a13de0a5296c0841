package topology

import (
	"context"
	"errors"
	"strings"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

var errClusterDown = errorreply.New("CLUSTERDOWN The cluster is down")

// Covered reports whether every slot has an owner.
func (t *Table) Covered() bool {
	for slot := range NumSlots {
		if t.owners.get(slot) == nil {
			return false
		}
	}
	return true
}

// Ping returns why n, a primary, would not serve a call, or nil.
//
// A server answers PING while its cluster is down, and checks permissions before it says that
// it is busy. So a user who may not send the plain questions is asked for what calls need.
func (t *Table) Ping(ctx context.Context, n *Node) error {
	state := []string{"cluster", "info"}
	if t.Single() || t.cfg.Unredirected {
		state = Hello
	}
	n.Warm(ctx)
	replies, err := n.Ask(ctx, state, []string{"ping"})
	if err != nil {
		return errors.Unwrap(err) // The caller names the node.
	}
	if _, err := n.judgeRole(replies[0]); err != nil {
		return err
	}
	if strings.Contains(resp.Text(replies[0]), "cluster_state:fail") {
		return errClusterDown
	}
	switch pong := resp.ErrorText(replies[1]); {
	case pong != "" && errorreply.Code(pong) != "NOPERM":
		return errorreply.New(pong)
	case pong == "" && errorreply.Code(resp.ErrorText(replies[0])) != "NOPERM":
		return nil
	}

	// ASKING has no key that could be forbidden, and lasts for one command.
	if replies, err = n.Ask(ctx, []string{"asking"}, []string{"cluster", "slots"}, []string{"exists", ""}); err != nil {
		return errors.Unwrap(err)
	}
	for _, reply := range replies {
		if text := resp.ErrorText(reply); errorreply.Transient(text) && !errorreply.IsRedirect(text) {
			return errorreply.New(text)
		}
	}
	if view, err := ParseSlots(replies[1], n.Addr); err == nil && view.Served() < NumSlots {
		return errClusterDown
	}
	return nil
}
