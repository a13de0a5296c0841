// Package wire is what an op is on the wire: its kinds, its arguments, its scripts, the
// variants in which it can be sent, what its replies mean, and the slot of its key. It
// does no I/O, and knows no call or connection.
package wire
