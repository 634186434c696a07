package agentapi

import (
	"bytes"
	"errors"
	"io"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

type wire struct {
	io.Reader
	bytes.Buffer
}

func (w *wire) Read(p []byte) (int, error) { return w.Reader.Read(p) }

// version1 is what every later agent must accept, and every later hostd must send to an old one.
const version1 = "\x00\x39\x00\x00\x00" +
	"\x10\x00\x00\x00\x01\xca\x9a\x3b\x00\x00\x00\x00\x07\x00\x00\x00\x00\x00\x00\x00" +
	"\x01\x00\x00\x00e\x02\x00\x00\x00id\x02\x00\x00\x00me\x01\x00\x00\x00/" +
	"\x0b\x00\x00\x00\x01\x00\x00\x00A\x02\x00\x00\x00\n\xff"

var sample = Identity{
	Now: time.Unix(1, 1), Epoch: 7, Entropy: []byte("e"), SandboxID: "id",
	Defaults: Defaults{User: "me", Workdir: "/", Env: map[string]string{"A": "\n\xff"}},
}

func TestTheGreetingKeepsItsFormat(t *testing.T) {
	host := &wire{Reader: strings.NewReader("\x01\x00\x00\x00\x01")}
	if version, err := Greet(host, sample); version != 1 || err != nil || host.String() != version1 {
		t.Errorf("sent %q, and got version %d and %v", host.String(), version, err)
	}
	for _, first := range []int{1, 3, 20, len(version1)} {
		guest := &wire{Reader: iotest.OneByteReader(strings.NewReader(version1[first:]))}
		var got Identity
		err := Answer(guest, []byte(version1[:first]), func(id Identity) error { got = id; return nil })
		if err != nil || !reflect.DeepEqual(got, sample) || guest.String() != "\x01\x00\x00\x00\x02" {
			t.Errorf("with %d bytes at first, got %+v and %v, and answered %q", first, got, err, guest.String())
		}
	}
}

func TestARefusalReachesTheHost(t *testing.T) {
	guest := &wire{}
	if Answer(guest, []byte(version1), func(Identity) error { return errors.New("no clock") }) == nil {
		t.Error("the connection may go on")
	}
	if _, err := Greet(&wire{Reader: &guest.Buffer}, sample); err == nil || !strings.Contains(err.Error(), "no clock") {
		t.Errorf("got %v", err)
	}
}

// FuzzGreeting checks that no bytes make either side panic, or hostd read past its bound.
func FuzzGreeting(f *testing.F) {
	f.Add(version1)
	f.Add(version1[:40])
	f.Add("\xff\xff\xff\xff")
	f.Add("\x00\x08\x00\x00\x00\xff\xff\xff\xff")
	f.Fuzz(func(t *testing.T, data string) {
		reply := strings.NewReader(data)
		_, _ = Greet(&wire{Reader: reply}, sample)
		if read := len(data) - reply.Len(); read > 4+maxAnswerBytes {
			t.Errorf("%d bytes were read", read)
		}
		if data != "" {
			_ = Answer(&wire{Reader: strings.NewReader("")}, []byte(data), func(Identity) error { return nil })
		}
	})
}
