package fileop

import (
	"bytes"
	"encoding/hex"
	"errors"
	"strings"
	"testing"
)

var sample = Request{
	Args: Args{ID: 1, Op: Rename, Flags: NoReplace, Node: 2, Other: 3, Offset: 4, Size: 5, Mode: 6, UID: 7, GID: 8, Atime: 9, Mtime: -1},
	Name: "a\xff", NewName: "b", Data: []byte("c"),
}

// Guests in stored captures send exactly this.
func TestTheLayoutOfARequestIsFixed(t *testing.T) {
	want := strings.ReplaceAll("52000000 0100000000000000 23000000 02000000 0200000000000000 0300000000000000 0400000000000000 "+
		"0500000000000000 06000000 07000000 08000000 0900000000000000 ffffffffffffffff 0261ff 0162 63", " ", "")
	if got := hex.EncodeToString(sample.Encode()); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestLongMessagesAreRefused(t *testing.T) {
	longest := Request{Name: strings.Repeat("n", MaxName), NewName: strings.Repeat("m", MaxName), Data: make([]byte, MaxData)}
	if _, err := ReadRequest(bytes.NewReader(longest.Encode())); err != nil {
		t.Errorf("the longest request: %v", err)
	}
	for _, message := range [][]byte{Request{Data: make([]byte, MaxData+1)}.Encode(), []byte("GET / HTTP/1.1\r\n")} {
		if _, err := ReadRequest(bytes.NewReader(message)); !errors.Is(err, ErrMalformed) {
			t.Errorf("%.20q: got %v", message, err)
		}
	}
}

func FuzzWhatDecodesEncodesToTheSameBytes(f *testing.F) {
	f.Add(sample.Encode())
	f.Add(Reply{Result: Result{ID: 1, Attr: Attr{Node: 2}}, Data: []byte("data")}.Encode())
	f.Add(EncodeEntries([]Entry{{1, 2, "a"}, {3, 4, strings.Repeat("b", MaxName)}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		if r, err := ReadRequest(bytes.NewReader(b)); err == nil && !bytes.HasPrefix(b, r.Encode()) {
			t.Errorf("request %+v", r)
		}
		if r, err := ReadReply(bytes.NewReader(b)); err == nil && !bytes.HasPrefix(b, r.Encode()) {
			t.Errorf("reply %+v", r)
		}
		if entries, err := DecodeEntries(b); err == nil && !bytes.Equal(b, EncodeEntries(entries)) {
			t.Errorf("entries %+v", entries)
		}
	})
}
