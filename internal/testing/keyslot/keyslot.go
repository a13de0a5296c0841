// Package keyslot maps keys to cluster slots for the test clusters.
//
// It computes the checksum bit by bit and shares no code with the library's
// own hash, so tests can use each to check the other.
package keyslot

import "strings"

// Count is the number of slots in a cluster.
const Count = 16384

// Of returns the slot of key: the CRC-16/XMODEM of its hash tag, or of the
// whole key if it has none, modulo Count.
func Of(key string) int {
	if _, rest, opened := strings.Cut(key, "{"); opened {
		if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
			key = tag
		}
	}
	var crc uint16
	for i := range len(key) {
		crc ^= uint16(key[i]) << 8
		for range 8 {
			crc = crc<<1 ^ (crc>>15)*0x1021
		}
	}
	return int(crc) % Count
}
