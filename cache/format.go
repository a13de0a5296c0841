package cache

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"
)

// These are stored data, described in docs/cache.md. C1 begins no UTF-8
// text and no MessagePack value, so values seldom need the escape.
const (
	reservedPrefix = "\xc1\x00rb"
	leasePrefix    = reservedPrefix + "L"
	absenceMarker  = reservedPrefix + "N"
	escapePrefix   = reservedPrefix + "V"
	stampPrefix    = reservedPrefix + "T"
	reloadPrefix   = reservedPrefix + "R"

	tokenSize  = 16
	stampSize  = len(stampPrefix) + 8 + 8 + 1
	reloadSize = len(reloadPrefix) + tokenSize + 8 + 8
)

// A token identifies the leases of one flight.
type token [tokenSize]byte

// unixMilli is a stored time. Zero means none.
type unixMilli int64

func milli(t time.Time) unixMilli { return unixMilli(t.UnixMilli()) }

type entryKind uint8

const (
	entryUnknown entryKind = iota
	entryValue
	entryAbsence
	entryLease
)

// An entry is what a key holds, as of some time. A value or an absence is called an
// answer. The payload points into the stored bytes.
type entry struct {
	kind    entryKind
	payload []byte // the codec's bytes, for a value

	// The rest is zero for a bare value or absence.
	stamp stamp
	token token     // of a lease or a reload
	until unixMilli // when a reload's lease runs out
	// expires is when the answer inside a reload runs out, if the key's own TTL
	// was lengthened to outlast the load.
	expires unixMilli
}

// A stamp is the age of an answer, for RefreshAfter.
type stamp struct {
	stored   unixMilli
	retry    unixMilli // no reload starts before this
	failures uint8     // of reloads, in a row
}

func (e *entry) answers() bool { return e.kind == entryValue || e.kind == entryAbsence }

func reserved(stored []byte) bool { return hasPrefix(stored, reservedPrefix) }

func hasPrefix(stored []byte, prefix string) bool { return bytes.HasPrefix(stored, []byte(prefix)) }

// parse returns what stored means at the time now.
func parse(stored []byte, now unixMilli) (e entry) {
	if !reserved(stored) {
		return entry{kind: entryValue, payload: stored}
	}
	if hasPrefix(stored, leasePrefix) && len(stored) == len(leasePrefix)+tokenSize {
		return entry{kind: entryLease, token: token(stored[len(leasePrefix):])}
	}
	if isReload(stored) {
		fields := stored[len(reloadPrefix):]
		e.token = token(fields)
		e.until = readTime(fields[tokenSize:])
		e.expires = readTime(fields[tokenSize+8:])
		if e.expires != 0 && now >= e.expires {
			if now < e.until {
				e.kind = entryLease
			}
			return e
		}
		stored = stored[reloadSize:]
	}
	if isStamped(stored) {
		fields := stored[len(stampPrefix):]
		e.stamp = stamp{stored: readTime(fields), retry: readTime(fields[8:]), failures: fields[16]}
		stored = stored[stampSize:]
	}
	switch {
	case !reserved(stored):
		e.kind = entryValue
		e.payload = stored
	case hasPrefix(stored, escapePrefix):
		e.kind = entryValue
		e.payload = stored[len(escapePrefix):]
	case string(stored) == absenceMarker:
		e.kind = entryAbsence
	}
	return e
}

// sameAnswer reports whether a and b hold the same value, or both an absence, whatever
// their stamps and leases.
func sameAnswer(a, b []byte) bool {
	x := parse(a, 0)
	y := parse(b, 0)
	return x.kind == y.kind && bytes.Equal(x.payload, y.payload)
}

func isReload(stored []byte) bool {
	return hasPrefix(stored, reloadPrefix) && len(stored) >= reloadSize
}

func isStamped(stored []byte) bool { return hasPrefix(stored, stampPrefix) && len(stored) >= stampSize }

func readTime(b []byte) unixMilli { return unixMilli(binary.BigEndian.Uint64(b)) }

func appendTime(b []byte, t unixMilli) []byte { return binary.BigEndian.AppendUint64(b, uint64(t)) }

// escape returns what to store for the codec's bytes, which may be those bytes.
func escape(payload []byte) []byte {
	if reserved(payload) {
		return slices.Concat([]byte(escapePrefix), payload)
	}
	return payload
}

func leaseEntry(t token) []byte { return append([]byte(leasePrefix), t[:]...) }

// withStamp returns answer, a value or an absence, with s in place of any stamp it had.
func withStamp(answer []byte, s stamp) []byte {
	if isStamped(answer) {
		answer = answer[stampSize:]
	}
	b := append(make([]byte, 0, stampSize+len(answer)), stampPrefix...)
	b = append(appendTime(appendTime(b, s.stored), s.retry), s.failures)
	return append(b, answer...)
}

// withReload returns a lease that still carries answer.
func withReload(answer []byte, t token, until, expires unixMilli) []byte {
	b := append(make([]byte, 0, reloadSize+len(answer)), reloadPrefix...)
	b = appendTime(appendTime(append(b, t[:]...), until), expires)
	return append(b, answer...)
}

// withoutReload undoes withReload, and leaves any other entry as it is.
func withoutReload(stored []byte) []byte {
	if isReload(stored) {
		return stored[reloadSize:]
	}
	return stored
}
