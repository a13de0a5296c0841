package cache

import "bytes"

// A slab lets the copies of small values share an allocation.
type slab []byte

// slabSize bounds what a small copy keeps alive.
const slabSize = 1 << 10

// clone returns a copy of b, which is never nil. It is the first of at most n.
func (s *slab) clone(b []byte, n int) []byte {
	if len(b) > slabSize/4 {
		return bytes.Clone(b)
	}
	if len(*s) < len(b) || *s == nil {
		*s = make([]byte, min(len(b)*n, slabSize))
	}
	size := copy(*s, b)
	b = (*s)[:size:size]
	*s = (*s)[size:]
	return b
}

// carve returns a zero T from spare, which it refills for up to n. One that is kept holds
// the others alive, so they are few.
func carve[T any](spare *[]T, n int) *T {
	if len(*spare) == 0 {
		*spare = make([]T, min(n, 256))
	}
	one := &(*spare)[0]
	*spare = (*spare)[1:]
	return one
}
