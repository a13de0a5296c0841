package resp

// Kind is the type of a [Value]. Types that differ only between RESP2 and RESP3
// share a Kind.
type Kind uint8

// The kinds of Value.
const (
	Null   Kind = iota
	String      // a bulk or verbatim string
	Status      // a simple string
	Number      // an integer, double or big number as text; a boolean is 1 or 0
	Error       // a simple or blob error
	List        // an array, a set, or a map's keys and values in turn
	Push        // a list that no command asked for

	// Oversized stands for a valid value that is past the [Decoder]'s limits, and was dropped.
	Oversized
)

// A Value is a reply or one of its elements. Replies are stored flat: a list is
// followed by its elements, so that decoding allocates only for their bytes.
type Value struct {
	Data []byte // nil for Null, List, Push and Oversized, and never otherwise
	Len  uint32 // the number of elements of a List or Push
	Kind Kind
}

// Cut splits values into its first reply, with all of its elements, and the
// rest. That reply must be complete.
func Cut(values []Value) (reply, rest []Value) {
	end := 1
	for i := 0; i < end; i++ {
		end += int(values[i].Len)
	}
	return values[:end], values[end:]
}

// Elements returns the elements of a complete reply, each with its own
// elements. It returns none if the reply is not a list.
func Elements(reply []Value) [][]Value {
	elements := make([][]Value, reply[0].Len)
	rest := reply[1:]
	for i := range elements {
		elements[i], rest = Cut(rest)
	}
	return elements
}
