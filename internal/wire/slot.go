package wire

import "strings"

// NumSlots is the number of hash slots in a cluster.
const NumSlots = 16384

// Slot returns the hash slot of key, or of its hash tag if it has one.
func Slot(key string) int {
	open := 0
	if !strings.HasPrefix(key, "{") { // That is where tags usually are.
		open = strings.IndexByte(key, '{')
	}
	for end := open + 1; open >= 0 && end < len(key); end++ { // Tags are too short for IndexByte to pay.
		if key[end] == '}' {
			if end > open+1 {
				key = key[open+1 : end]
			}
			break
		}
	}
	return int(crc16(key) % NumSlots)
}

// crcTables[n][b] is the CRC of the byte b followed by n zero bytes.
var crcTables = func() (t [8][256]uint16) {
	const polynomial = 0x1021
	for b := range t[0] {
		crc := uint16(b) << 8
		for range 8 {
			crc = crc<<1 ^ polynomial*(crc>>15)
		}
		t[0][b] = crc
	}
	for n := 1; n < len(t); n++ {
		for b, crc := range t[n-1] {
			t[n][b] = crc<<8 ^ t[0][crc>>8]
		}
	}
	return t
}()

// crc16 is CRC-16/XMODEM. It takes eight bytes at a step, because those eight
// table lookups do not wait for one another.
func crc16(s string) (crc uint16) {
	t := &crcTables
	for ; len(s) >= 8; s = s[8:] {
		crc = t[7][s[0]^byte(crc>>8)] ^ t[6][s[1]^byte(crc)] ^ t[5][s[2]] ^ t[4][s[3]] ^
			t[3][s[4]] ^ t[2][s[5]] ^ t[1][s[6]] ^ t[0][s[7]]
	}
	for i := range len(s) {
		crc = crc<<8 ^ t[0][s[i]^byte(crc>>8)]
	}
	return crc
}
