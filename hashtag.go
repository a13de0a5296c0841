package redisbatch

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
)

// A TagSet puts keys under a few hash tags, so that a batch falls in a few
// slots and costs a few commands. It is immutable. The zero TagSet is not usable.
//
// The tags and their order are part of every key's name: another set finds
// nothing that this one stored.
type TagSet struct{ tags []string }

const (
	maxTemplateLen = 256
	maxTagWalk     = 1 << 22
)

// SpreadTags returns n tags, one in each nth of the slots. It needs no topology,
// so it gives the same set in every process, before and after a resize.
//
// It walks 0, 1, 2, ... through template, and tag i is the first whose
// slot*n/NumSlots is i. A template has exactly one %d, no other %, no braces and
// at most 256 bytes; n is from 1 to NumSlots.
func SpreadTags(template string, n int) (*TagSet, error) {
	candidates, err := walkTemplate(template)
	if err != nil {
		return nil, err
	}
	if err := checkTagCount("n", n); err != nil {
		return nil, err
	}
	tags := make([]string, n)
	missing := n
	for tag, slot := range candidates {
		if place := &tags[slot*n/NumSlots]; *place == "" {
			*place = tag
			if missing--; missing == 0 {
				return &TagSet{tags}, nil
			}
		}
	}
	return nil, fmt.Errorf("redisbatch: template %q gives no tag for %d of %d parts in %d tries", template, missing, n, maxTagWalk)
}

// MineTags returns perPrimary tags for each primary, in the order found.
// primaries gives each one's slots; those with none are left out.
//
// It walks 0, 1, 2, ... through template (see [SpreadTags]), for about four
// million tries at most, and keeps each tag that lands on a primary with room
// left. A set has at most NumSlots tags.
//
// Another topology gives another set, which renames most keys. Save
// [TagSet.Tags] and restore it with [NewTagSet], or use SpreadTags.
func MineTags(template string, perPrimary int, primaries [][]SlotRange) (*TagSet, error) {
	candidates, err := checkMining(template, perPrimary)
	if err != nil {
		return nil, err
	}
	room := make([]int, len(primaries))
	wanted := 0
	roomAt := make([]*int, NumSlots)
	for p, ranges := range primaries {
		for _, r := range ranges {
			if r.Start < 0 || r.Start > r.End || r.End >= NumSlots {
				return nil, fmt.Errorf("redisbatch: range %d-%d of primary %d is not a range within 0-%d", r.Start, r.End, p, NumSlots-1)
			}
			for slot := r.Start; slot <= r.End; slot++ {
				if roomAt[slot] != nil {
					return nil, fmt.Errorf("redisbatch: range %d-%d of primary %d overlaps another at slot %d", r.Start, r.End, p, slot)
				}
				roomAt[slot] = &room[p]
			}
		}
		if len(ranges) > 0 {
			room[p] = perPrimary
			wanted += perPrimary
		}
	}
	if wanted == 0 {
		return nil, errors.New("redisbatch: no primary has a slot range")
	}
	if err := checkTagCount("perPrimary times the primaries", wanted); err != nil {
		return nil, err
	}

	tags := make([]string, 0, wanted)
	for tag, slot := range candidates {
		if left := roomAt[slot]; left != nil && *left > 0 {
			*left--
			if tags = append(tags, tag); len(tags) == wanted {
				return &TagSet{tags}, nil
			}
		}
	}
	return nil, fmt.Errorf("redisbatch: template %q gives primary %d fewer than perPrimary (%d) tags in %d tries",
		template, slices.IndexFunc(room, func(left int) bool { return left > 0 }), perPrimary, maxTagWalk)
}

// NewTagSet restores a set from what [TagSet.Tags] returned: from 1 to NumSlots
// different tags, none empty and none with a brace.
func NewTagSet(tags []string) (*TagSet, error) {
	if err := checkTagCount("the number of tags", len(tags)); err != nil {
		return nil, err
	}
	seen := make(map[string]bool, len(tags))
	for i, tag := range tags {
		if tag == "" || strings.ContainsAny(tag, "{}") {
			return nil, fmt.Errorf("redisbatch: tag %d (%.64q) is empty or has a brace", i, tag)
		}
		if seen[tag] {
			return nil, fmt.Errorf("redisbatch: tag %d (%.64q) is given twice", i, tag)
		}
		seen[tag] = true
	}
	return &TagSet{slices.Clone(tags)}, nil
}

// Tags returns a copy of the tags, in order and without braces.
func (t *TagSet) Tags() []string { return slices.Clone(t.tags) }

// Key returns the name to store key under:
//
//	"{" + tags[Slot(key)*len(tags)/NumSlots] + "}" + key
//
// Keys that shared a slot still do. This format will not change.
func (t *TagSet) Key(key string) string {
	return "{" + t.tags[Slot(key)*len(t.tags)/NumSlots] + "}" + key
}

func checkMining(template string, perPrimary int) (iter.Seq2[string, int], error) {
	candidates, err := walkTemplate(template)
	if err != nil {
		return nil, err
	}
	return candidates, checkTagCount("perPrimary", perPrimary)
}

func checkTagCount(name string, n int) error {
	if n < 1 || n > NumSlots {
		return fmt.Errorf("redisbatch: %s is %d: it must be from 1 to %d", name, n, NumSlots)
	}
	return nil
}

// walkTemplate returns the tags of template with their slots, a bounded number.
func walkTemplate(template string) (iter.Seq2[string, int], error) {
	prefix, suffix, found := strings.Cut(template, "%d")
	if len(template) > maxTemplateLen || !found || strings.ContainsAny(prefix+suffix, "%{}") {
		return nil, fmt.Errorf("redisbatch: template %.64q must have exactly one %%d, no other %%, no braces and at most %d bytes",
			template, maxTemplateLen)
	}
	return func(yield func(string, int) bool) {
		for n := range maxTagWalk {
			if tag := prefix + strconv.Itoa(n) + suffix; !yield(tag, Slot(tag)) {
				return
			}
		}
	}, nil
}
