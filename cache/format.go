package cache

import (
	"bytes"
	"crypto/rand"
	"slices"
)

// These are stored data, described in the package comment. C1 begins no UTF-8
// text and no MessagePack value, so values seldom need the escape.
const (
	reservedPrefix = "\xc1\x00rb"
	leasePrefix    = reservedPrefix + "L"
	absenceMarker  = reservedPrefix + "N"
	escapePrefix   = reservedPrefix + "V"
	tokenSize      = 16
)

type storedKind int

const (
	storedValue storedKind = iota
	storedLease
	storedAbsence
	storedOther
)

// parse returns what stored is, and the codec's bytes if it is a value.
func parse(stored []byte) (storedKind, []byte) {
	switch {
	case !bytes.HasPrefix(stored, []byte(reservedPrefix)):
		return storedValue, stored
	case bytes.HasPrefix(stored, []byte(escapePrefix)):
		return storedValue, stored[len(escapePrefix):]
	case bytes.HasPrefix(stored, []byte(leasePrefix)) && len(stored) == len(leasePrefix)+tokenSize:
		return storedLease, nil
	case string(stored) == absenceMarker:
		return storedAbsence, nil
	}
	return storedOther, nil
}

// escape returns what to store for the codec's bytes, which may be those bytes.
func escape(payload []byte) []byte {
	if bytes.HasPrefix(payload, []byte(reservedPrefix)) {
		return slices.Concat([]byte(escapePrefix), payload)
	}
	return payload
}

func newLease() []byte {
	var token [tokenSize]byte
	_, _ = rand.Read(token[:]) // it never fails
	return append([]byte(leasePrefix), token[:]...)
}
