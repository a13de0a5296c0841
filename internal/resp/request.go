// Package resp builds requests and decodes replies in the Redis protocol, RESP2
// and RESP3. It knows no op, chunk or node, and does no I/O.
package resp

import (
	"bytes"
	"strconv"
)

// AppendArray appends the header of a command with n args, its name included.
func AppendArray(request []byte, n int) []byte { return appendHeader(request, '*', n) }

// AppendArg appends one arg of a command.
func AppendArg[T string | []byte](request []byte, arg T) []byte {
	request = append(appendHeader(request, '$', len(arg)), arg...)
	return append(request, '\r', '\n')
}

// ArgSize returns how many bytes [AppendArg] appends for an arg of length n.
func ArgSize(n int) int {
	size := n + len("$0\r\n\r\n")
	for ; n >= 10; n /= 10 {
		size++
	}
	return size
}

// AppendInt appends n as one arg of a command.
func AppendInt(request []byte, n int64) []byte {
	if n < 0 || n >= 1e9 {
		var digits [20]byte
		return AppendArg(request, strconv.AppendInt(digits[:0], n, 10))
	}
	// The length has one digit, so the number can be written in place.
	start := len(request) + len("$0\r\n")
	request = strconv.AppendUint(append(request, "$0\r\n"...), uint64(n), 10)
	request[start-len("0\r\n")] += byte(len(request) - start)
	return append(request, '\r', '\n')
}

// AppendCommand appends a whole command.
func AppendCommand(request []byte, args ...string) []byte {
	request = AppendArray(request, len(args))
	for _, arg := range args {
		request = AppendArg(request, arg)
	}
	return request
}

func appendHeader(request []byte, marker byte, n int) []byte {
	switch {
	case n < 10:
		return append(request, marker, byte('0'+n), '\r', '\n')
	case n < 100:
		return append(request, marker, byte('0'+n/10), byte('0'+n%10), '\r', '\n')
	}
	return append(strconv.AppendInt(append(request, marker), int64(n), 10), '\r', '\n')
}

// CutArray returns the number of args of the first command in request, which
// this package has built, and what follows the header.
func CutArray[T string | []byte](request T) (n int, rest T) {
	end := 1
	for ; request[end] != '\r'; end++ {
		n = n*10 + int(request[end]-'0')
	}
	return n, request[end+len("\r\n"):]
}

// CutArg returns the arg that request starts with, and what follows it.
func CutArg[T string | []byte](request T) (arg, rest T) {
	size, rest := CutArray(request)
	return rest[:size], rest[size+len("\r\n"):]
}

// CommandName returns the name of the first command in request.
func CommandName(request []byte) []byte {
	request = request[bytes.IndexByte(request, '$')+1:]
	size, digits := leadingNumber(request)
	return request[digits+len("\r\n"):][:size]
}

// CountCommands returns how many whole commands the start of a request holds. A
// server does not run a command until its last byte has arrived.
func CountCommands(request []byte) (commands int) {
	header := func() (n int, ok bool) {
		line, rest, ok := bytes.Cut(request, []byte("\r\n"))
		if ok {
			n, _ = leadingNumber(line[1:])
		}
		request = rest
		return n, ok
	}
	for ; ; commands++ {
		args, ok := header()
		if !ok {
			return commands
		}
		for range args {
			size, ok := header()
			if size += len("\r\n"); !ok || size > len(request) {
				return commands
			}
			request = request[size:]
		}
	}
}

// leadingNumber reads up to nine digits, which fit an int everywhere.
func leadingNumber(text []byte) (n, digits int) {
	for ; digits < min(len(text), 9) && text[digits]-'0' <= 9; digits++ {
		n = n*10 + int(text[digits]-'0')
	}
	return n, digits
}
