package scan

import "strings"

// matches reports whether key fits a pattern of SCAN's MATCH. Like a server, it
// works on bytes and finds no pattern malformed, so path.Match will not do.
func matches(pattern, key string) bool {
	if key == "" {
		return pattern == "*"
	}
	// After a mismatch, the last star takes one more byte and matching goes on from there.
	var afterStar, keyAtStar string
	for key != "" {
		rest, ok := matchByte(pattern, key[0])
		switch {
		case strings.HasPrefix(pattern, "*"):
			pattern = rest
			afterStar = rest
			keyAtStar = key
		case ok:
			pattern = rest
			key = key[1:]
		case keyAtStar == "": // There has been no star.
			return false
		default:
			keyAtStar = keyAtStar[1:]
			pattern = afterStar
			key = keyAtStar
		}
	}
	return strings.Trim(pattern, "*") == ""
}

// matchByte reports whether the start of pattern stands for b, and returns the rest.
func matchByte(pattern string, b byte) (rest string, ok bool) {
	switch {
	case pattern == "":
		return "", false
	case pattern[0] == '?':
		return pattern[1:], true
	case pattern[0] == '[':
		return matchClass(pattern[1:], b)
	case pattern[0] == '\\' && len(pattern) > 1:
		return pattern[2:], pattern[1] == b
	}
	return pattern[1:], pattern[0] == b
}

// matchClass is matchByte for what follows a '['. The pattern's end closes the class.
func matchClass(class string, b byte) (rest string, ok bool) {
	class, negated := strings.CutPrefix(class, "^")
	for class != "" && class[0] != ']' {
		size := 1
		low := class[0]
		switch {
		case class[0] == '\\' && len(class) > 1:
			size = 2
			low = class[1]
		case len(class) > 2 && class[1] == '-':
			size = 3
		}
		// Servers compare C chars, which are signed on x86.
		from := int8(low)
		to := int8(class[size-1])
		ok = ok || (min(from, to) <= int8(b) && int8(b) <= max(from, to))
		class = class[size:]
	}
	return strings.TrimPrefix(class, "]"), ok != negated
}
