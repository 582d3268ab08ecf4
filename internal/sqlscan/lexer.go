package sqlscan

import (
	"errors"
	"strings"
	"unicode/utf8"
)

// The limits on a text. Below them, reading takes linear time.
const (
	MaxLength     = 16 << 20
	MaxTokens     = 2_000_000
	MaxStatements = 100_000
	MaxNesting    = 1000
)

// The reasons why a text cannot be read.
var (
	ErrTooLong     = errors.New("the text is over 16 MiB, 2,000,000 tokens or 100,000 statements")
	ErrTooDeep     = errors.New("brackets nest more than 1000 deep")
	ErrUnicodeName = errors.New(`a name is written as U&"..."`)
	ErrMalformed   = errors.New("a quote, comment or bracket is not closed, or a byte is not SQL")
)

const (
	maxNameBytes  = 63
	spaces        = " \t\n\r\f\v"
	operatorBytes = "+-*/<>=~!@#%^&|`?"
)

type lexer struct {
	source string
	at     int
	out    tokens
	open   []int // indexes of the brackets that are not closed yet
}

// tokenize assumes standard_conforming_strings, which is the server's default.
func tokenize(source string) (tokens, error) {
	if len(source) > MaxLength {
		return nil, ErrTooLong
	}
	if strings.IndexByte(source, 0) >= 0 {
		return nil, ErrMalformed
	}
	l := lexer{source: source, out: make(tokens, 0, min(len(source)/3+1, 1<<16))}
	for l.at < len(source) {
		if err := l.step(); err != nil {
			return nil, err
		}
		if len(l.out) > MaxTokens {
			return nil, ErrTooLong
		}
	}
	if len(l.open) > 0 {
		return nil, ErrMalformed
	}
	return l.out, nil
}

func (l *lexer) peek(ahead int) byte {
	if l.at+ahead >= len(l.source) {
		return 0
	}
	return l.source[l.at+ahead]
}

func (l *lexer) emit(kind tokenKind, value string, length int) {
	l.out = append(l.out, token{kind: kind, value: value, start: int32(l.at), end: int32(l.at + length)})
	l.at += length
}

// run returns the offset of the first byte from offset on that does not match.
func (l *lexer) run(offset int, match func(byte) bool) int {
	for match(l.peek(offset)) {
		offset++
	}
	return offset
}

func isDigit(c byte) bool    { return '0' <= c && c <= '9' }
func isLetter(c byte) bool   { return 'a' <= c|0x20 && c|0x20 <= 'z' || c == '_' || c >= 0x80 }
func isTagByte(c byte) bool  { return isLetter(c) || isDigit(c) }
func isWordByte(c byte) bool { return isTagByte(c) || c == '$' }
func isSpace(c byte) bool    { return strings.IndexByte(spaces, c) >= 0 }
func inLine(c byte) bool     { return c != 0 && c != '\n' && c != '\r' }

func (l *lexer) step() error {
	rest := l.source[l.at:]
	switch c, next := rest[0], l.peek(1); {
	case isSpace(c):
		l.at++
	case c == '-' && next == '-':
		l.at += l.run(2, inLine)
	case c == '/' && next == '*':
		return l.blockComment()
	case c == '\'':
		return l.quoted(0)
	case next == '\'' && strings.IndexByte("bBeEnNxX", c) >= 0:
		return l.quoted(1)
	case c|0x20 == 'u' && next == '&' && l.peek(2) == '\'':
		return l.quoted(2)
	case c|0x20 == 'u' && next == '&' && l.peek(2) == '"':
		return ErrUnicodeName
	case c == '"':
		return l.quotedName()
	case isLetter(c):
		l.word()
	case isDigit(c) || c == '.' && isDigit(next):
		l.number()
	case c == '$' && isDigit(next):
		end := l.run(1, isDigit)
		l.emit(parameter, rest[1:end], end)
	case c == '$':
		return l.dollarQuoted()
	case c == ':' && next == ':', c == '.' && next == '.':
		l.emit(punctuation, rest[:2], 2)
	case strings.IndexByte(operatorBytes, c) >= 0:
		l.operator()
	default:
		return l.punctuation(c)
	}
	return nil
}

func (l *lexer) blockComment() error {
	for depth := 0; l.at < len(l.source); {
		switch c, next := l.peek(0), l.peek(1); {
		case c == '/' && next == '*':
			depth, l.at = depth+1, l.at+2
		case c == '*' && next == '/':
			if depth, l.at = depth-1, l.at+2; depth == 0 {
				return nil
			}
		default:
			l.at++
		}
	}
	return ErrMalformed
}

func (l *lexer) word() {
	end := l.run(1, isWordByte)
	kind := word
	if l.out.at(len(l.out) - 1).is(".") {
		kind = identifier
	}
	l.emit(kind, truncate(lowerASCII(l.source[l.at:l.at+end])), end)
}

// lowerASCII folds as the server does in UTF-8: other letters keep their case.
func lowerASCII(name string) string {
	if !strings.ContainsFunc(name, func(r rune) bool { return 'A' <= r && r <= 'Z' }) {
		return name
	}
	folded := []byte(name)
	for i, c := range folded {
		if 'A' <= c && c <= 'Z' {
			folded[i] |= 0x20
		}
	}
	return string(folded)
}

func truncate(name string) string {
	if len(name) <= maxNameBytes {
		return name
	}
	end := maxNameBytes
	for end > 0 && !utf8.RuneStart(name[end]) {
		end--
	}
	return name[:end]
}

func (l *lexer) quotedName() error {
	inName := func(c byte) bool { return c != 0 && c != '"' }
	end := l.run(1, inName)
	for l.peek(end) == '"' && l.peek(end+1) == '"' {
		end = l.run(end+2, inName)
	}
	if l.peek(end) != '"' || end == 1 {
		return ErrMalformed
	}
	l.emit(identifier, truncate(strings.ReplaceAll(l.source[l.at+1:l.at+end], `""`, `"`)), end+1)
	return nil
}

// number leaves a hexadecimal or grouped constant as a number and a word, as
// servers before 15 do. No strict shape accepts that pair.
func (l *lexer) number() {
	end := l.run(0, isDigit)
	if l.peek(end) == '.' && l.peek(end+1) != '.' {
		end = l.run(end+1, isDigit)
	}
	if l.peek(end)|0x20 == 'e' {
		digits := end + 1
		if c := l.peek(digits); c == '+' || c == '-' {
			digits++
		}
		if isDigit(l.peek(digits)) {
			end = l.run(digits, isDigit)
		}
	}
	l.emit(number, l.source[l.at:l.at+end], end)
}

// quoted reads a string constant that has a prefix of the given length.
func (l *lexer) quoted(prefix int) error {
	escapes := prefix == 1 && l.peek(0)|0x20 == 'e'
	kind := text
	if prefix > 0 && !escapes {
		kind = opaqueText
	}
	var value []byte
	for i := prefix + 1; ; i++ {
		switch c := l.peek(i); {
		case c == 0:
			return ErrMalformed
		case c == '\\' && escapes:
			i++
			if known := strings.IndexByte(`\'nrt`, l.peek(i)); known >= 0 {
				value = append(value, "\\'\n\r\t"[known])
			} else {
				kind = opaqueText
			}
		case c != '\'':
			value = append(value, c)
		case l.peek(i+1) == '\'':
			value, i = append(value, c), i+1
		default:
			resume, ok := l.continuation(i + 1)
			if !ok {
				l.emit(kind, string(value), i+1)
				return nil
			}
			i = resume
		}
	}
}

// continuation finds the quote that resumes a string constant on a later line.
func (l *lexer) continuation(offset int) (int, bool) {
	for newline := false; ; {
		switch c := l.peek(offset); {
		case isSpace(c):
			newline, offset = newline || !inLine(c), offset+1
		case c == '-' && l.peek(offset+1) == '-':
			offset = l.run(offset, inLine)
		default:
			return offset, newline && c == '\''
		}
	}
}

func (l *lexer) dollarQuoted() error {
	end := l.run(1, isTagByte)
	if l.peek(end) != '$' {
		return ErrMalformed
	}
	rest := l.source[l.at:]
	tag := rest[:end+1]
	value, _, closed := strings.Cut(rest[len(tag):], tag)
	if !closed {
		return ErrMalformed
	}
	l.emit(text, value, len(value)+2*len(tag))
	return nil
}

func (l *lexer) operator() {
	rest := l.source[l.at:]
	end := 1
	for strings.IndexByte(operatorBytes, l.peek(end)) >= 0 &&
		!strings.HasPrefix(rest[end:], "--") && !strings.HasPrefix(rest[end:], "/*") {
		end++
	}
	// Trailing signs belong to the operand, as in a=-1, unless the operator has
	// a character that standard SQL lacks.
	symbol := rest[:end]
	if !strings.ContainsAny(symbol, "~!@#%^&|`?") {
		symbol = symbol[:max(1, len(strings.TrimRight(symbol, "+-")))]
	}
	if symbol == "!=" {
		symbol = "<>"
	}
	l.emit(operator, symbol, len(symbol))
	for i := len(symbol); i < end && len(l.out) <= MaxTokens; i++ {
		l.emit(operator, rest[i:i+1], 1)
	}
}

func (l *lexer) punctuation(c byte) error {
	switch c {
	case '(', '[':
		if len(l.open) == MaxNesting {
			return ErrTooDeep
		}
		l.open = append(l.open, len(l.out))
	case ')', ']':
		last := len(l.open) - 1
		if last < 0 || l.out[l.open[last]].is("(") != (c == ')') {
			return ErrMalformed
		}
		l.out[l.open[last]].span = int32(len(l.out) - l.open[last])
		l.open = l.open[:last]
	case ',', ';', '.', ':':
	default:
		return ErrMalformed
	}
	l.emit(punctuation, l.source[l.at:l.at+1], 1)
	return nil
}
