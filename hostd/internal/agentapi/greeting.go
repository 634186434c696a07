package agentapi

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The greeting is the first thing that hostd sends after a boot or a restore. The agent sets the clock, adds the entropy
// and reseeds the kernel's generator, and resets every other connection, since their peers are gone. It can be repeated,
// and the connection then carries HTTP like any other. One with neither an ID nor entropy only sets the clock.
//
// It is not HTTP and JSON because it is on the path of every start, where each page of code that the guest runs costs a
// page fault, or under emulation a translation.
//
// A greeting is GreetingMark and a field. Its reply is a field. A field is a 32-bit little-endian length and that many
// bytes. The greeting's field holds further fields, of which later versions may add more at the end: the time in Unix
// nanoseconds and the epoch (64 bits each), the entropy, the sandbox's ID, the user, the working directory, and the
// variables' names and values in turn. Since version 2, the words of the ENTRYPOINT and those of the CMD follow if they are
// known. The reply's field holds the agent's Version in one byte, and the text of its error, if any.
const (
	// GreetingMark cannot begin an HTTP request.
	GreetingMark = 0

	maxGreetingBytes = 16 << 20
	maxAnswerBytes   = 4 << 10
)

var order = binary.LittleEndian

// Identity makes a restored guest distinct from its siblings.
type Identity struct {
	Defaults
	Now       time.Time
	SandboxID string
	Epoch     uint64
	Entropy   []byte
}

// Greet gives the agent at the other end of a new connection its identity, and returns its Version.
func Greet(conn io.ReadWriter, id Identity) (version int, err error) {
	var env []byte
	for name, value := range id.Env {
		env = appendField(appendField(env, name), value)
	}
	body := appendField(nil, order.AppendUint64(order.AppendUint64(nil, uint64(id.Now.UnixNano())), id.Epoch))
	body = appendField(body, id.Entropy)
	for _, text := range [...]string{id.SandboxID, id.User, id.Workdir, string(env)} {
		body = appendField(body, text)
	}
	if c := id.Command; c != nil {
		for _, words := range [...][]string{c.Entrypoint, c.Cmd} {
			var list []byte
			for _, word := range words {
				list = appendField(list, word)
			}
			body = appendField(body, list)
		}
	}
	if _, err := conn.Write(appendField([]byte{GreetingMark}, body)); err != nil {
		return 0, err
	}
	answer, err := readField(conn, nil, maxAnswerBytes)
	switch {
	case err != nil:
		return 0, err
	case len(answer) == 0:
		return 0, errors.New("the answer is empty")
	case len(answer) > 1:
		return 0, fmt.Errorf("the answer is %q", answer[1:])
	}
	return int(answer[0]), nil
}

// Answer reads a greeting whose first bytes are in start, passes it to apply and replies. It returns apply's error.
func Answer(conn io.ReadWriter, start []byte, apply func(Identity) error) error {
	body, err := readField(conn, start[1:], maxGreetingBytes)
	if err != nil {
		return err
	}
	id, err := decodeIdentity(body)
	if err == nil {
		err = apply(id)
	}
	answer := []byte{Version}
	if err != nil {
		answer = append(answer, err.Error()...)
	}
	if _, err := conn.Write(appendField(nil, answer[:min(len(answer), maxAnswerBytes)])); err != nil {
		return err
	}
	return err
}

func decodeIdentity(body []byte) (id Identity, err error) {
	next := func(from *string) (field string) {
		if len(*from) < 4 || int(order.Uint32([]byte((*from)[:4]))) > len(*from)-4 {
			*from, err = "", errors.New("the greeting ends early")
			return ""
		}
		end := 4 + int(order.Uint32([]byte((*from)[:4])))
		field, *from = (*from)[4:end], (*from)[end:]
		return field
	}
	rest := string(body)
	numbers := []byte(next(&rest))
	if len(numbers) < 16 {
		return id, errors.New("the greeting has no time")
	}
	id.Now, id.Epoch = time.Unix(0, int64(order.Uint64(numbers))), order.Uint64(numbers[8:])
	id.Entropy = []byte(next(&rest))
	id.SandboxID, id.User, id.Workdir = next(&rest), next(&rest), next(&rest)
	id.Env = map[string]string{}
	for env := next(&rest); env != ""; {
		name := next(&env)
		id.Env[name] = next(&env)
	}
	if rest != "" {
		id.Command = new(hostrpc.ImageCommand)
		for _, words := range [...]*[]string{&id.Command.Entrypoint, &id.Command.Cmd} {
			for list := next(&rest); list != ""; {
				*words = append(*words, next(&list))
			}
		}
	}
	return id, err
}

func appendField[T string | []byte](b []byte, field T) []byte {
	return append(order.AppendUint32(b, uint32(len(field))), field...)
}

// readField reads the rest of a field that begins with have, and nothing after it.
func readField(r io.Reader, have []byte, limit int) ([]byte, error) {
	fill := func(n int) (err error) {
		if at := len(have); at < n {
			have = append(have[:at:at], make([]byte, n-at)...)
			_, err = io.ReadFull(r, have[at:])
		}
		return err
	}
	if err := fill(4); err != nil {
		return nil, err
	}
	n := int(order.Uint32(have))
	if n > limit {
		return nil, fmt.Errorf("a message has %d bytes, and the limit is %d", n, limit)
	}
	err := fill(4 + n)
	return have[4 : 4+n], err
}
