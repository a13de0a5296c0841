package clustertest

import (
	"bufio"
	"errors"
	"io"
	"strconv"
	"strings"
)

// maxLength is the servers' default limit on the bytes of one argument.
const maxLength = 512 << 20

var errProtocol = errors.New("ERR Protocol error: expected an array of bulk strings of at most 512 MiB each")

// A command is a name in upper case, then its arguments.
type command []string

func (c command) name() string { return c[0] }

// subcommand returns the first argument in upper case, or "" if there is none.
func (c command) subcommand() string {
	if len(c) < 2 {
		return ""
	}
	return strings.ToUpper(c[1])
}

// readCommand reads the next command. A malformed one is errProtocol.
func readCommand(r *bufio.Reader) (command, error) {
	count, err := readLength(r, '*')
	if err != nil {
		return nil, err
	}
	if count == 0 {
		return nil, errProtocol
	}
	cmd := make(command, 0, min(count, 1024))
	for range count {
		size, err := readLength(r, '$')
		if err != nil {
			return nil, err
		}
		arg := make([]byte, size+len("\r\n"))
		if _, err := io.ReadFull(r, arg); err != nil {
			return nil, err
		}
		cmd = append(cmd, string(arg[:size]))
	}
	cmd[0] = strings.ToUpper(cmd[0])
	return cmd, nil
}

func readLength(r *bufio.Reader, marker byte) (int, error) {
	line, err := r.ReadSlice('\n')
	if err != nil {
		return 0, err
	}
	n, err := strconv.Atoi(strings.TrimSpace(string(line[1:])))
	if line[0] != marker || err != nil || n < 0 || n > maxLength {
		return 0, errProtocol
	}
	return n, nil
}
