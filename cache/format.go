package cache

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"slices"
	"time"
)

// A Codec converts values to and from bytes. It must be safe for concurrent
// use. Unmarshal may keep the slice that it is given.
type Codec[V any] interface {
	Marshal(V) ([]byte, error)
	Unmarshal([]byte) (V, error)
}

// JSON is the [Codec] of encoding/json, without the checks that the default makes.
// A hit then lacks unexported fields, has U+FFFD for bytes that are not UTF-8, and
// has a float64 for any number in an interface.
type JSON[V any] struct{}

// Marshal returns v as JSON. It uses MarshalJSON methods with pointer receivers too.
func (JSON[V]) Marshal(v V) ([]byte, error) { return json.Marshal(&v) }

// Unmarshal parses data as JSON.
func (JSON[V]) Unmarshal(data []byte) (v V, err error) {
	err = json.Unmarshal(data, &v)
	return v, err
}

// Bytes is the [Codec] that stores a []byte as it is.
type Bytes struct{}

// Marshal returns v.
func (Bytes) Marshal(v []byte) ([]byte, error) { return v, nil }

// Unmarshal returns data.
func (Bytes) Unmarshal(data []byte) ([]byte, error) { return data, nil }

// String is the [Codec] that stores a string as its bytes.
type String struct{}

// Marshal returns the bytes of v.
func (String) Marshal(v string) ([]byte, error) { return []byte(v), nil }

// Unmarshal returns data as a string.
func (String) Unmarshal(data []byte) (string, error) { return string(data), nil }

// These are stored data, described in the package comment. C1 begins no UTF-8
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
	if hasPrefix(stored, leasePrefix) && len(stored) == len(leasePrefix)+tokenSize {
		return entry{kind: entryLease, token: token(stored[len(leasePrefix):])}
	}
	if isReload(stored) {
		fields := stored[len(reloadPrefix):]
		e.token, e.until, e.expires = token(fields), readTime(fields[tokenSize:]), readTime(fields[tokenSize+8:])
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
		e.kind, e.payload = entryValue, stored
	case hasPrefix(stored, escapePrefix):
		e.kind, e.payload = entryValue, stored[len(escapePrefix):]
	case string(stored) == absenceMarker:
		e.kind = entryAbsence
	}
	return e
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
