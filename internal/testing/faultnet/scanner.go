package faultnet

// A commandScanner finds the ends of commands in a stream of RESP requests. It
// makes no sense of other bytes, but gets through them.
type commandScanner struct {
	kind   byte // of the header being read: '*' or '$', or 0 before it
	number int  // of that header, so far
	args   int  // still to come in this command
	body   int  // bytes still to come of this argument and its CRLF
}

// scan consumes p until limit commands have ended. It returns how many bytes
// and commands that was.
func (s *commandScanner) scan(p []byte, limit int) (n, commands int) {
	for n < len(p) && commands < limit {
		if s.body <= 0 {
			s.scanHeader(p[n])
			n++
			continue
		}
		step := min(s.body, len(p)-n)
		n += step
		if s.body -= step; s.body == 0 {
			if s.args--; s.args == 0 {
				commands++
			}
		}
	}
	return n, commands
}

func (s *commandScanner) scanHeader(b byte) {
	switch {
	case s.kind == 0:
		s.kind, s.number = b, 0
	case '0' <= b && b <= '9':
		s.number = 10*s.number + int(b-'0')
	case b == '\n':
		switch s.kind {
		case '*':
			s.args = s.number
		case '$':
			s.body = s.number + len("\r\n")
		}
		s.kind = 0
	}
}
