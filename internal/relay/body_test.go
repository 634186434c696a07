package relay

import (
	"bytes"
	"crypto/rand"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestASecondAttemptGetsTheWholeBodyEvenIfTheReplyComesEarly(t *testing.T) {
	data := make([]byte, 5*bufferBytes+17)
	rand.Read(data)
	// The first attempt ends inside a buffer or at its end, and the reply comes during the replay or after it.
	for _, first := range []int64{1, bufferBytes, 3*bufferBytes + 5} {
		for _, beforeReply := range []int64{0, first - 1, first, first + 9} {
			r, body := TakeBody(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", bytes.NewReader(data)))
			var got bytes.Buffer
			for _, size := range []int64{first, beforeReply} {
				got.Reset()
				if err := body.Attach(r); err != nil {
					t.Fatal(err)
				}
				if _, err := io.CopyN(&got, r.Body, size); err != nil {
					t.Fatal(err)
				}
			}
			body.BeforeReply()
			if _, err := got.ReadFrom(r.Body); err != nil || !bytes.Equal(got.Bytes(), data) {
				t.Errorf("after %d bytes and %d: got %d bytes that differ, %v", first, beforeReply, got.Len(), err)
			}
			body.Close()
		}
	}
}

func BenchmarkBodyOfOneMiB(b *testing.B) {
	data, buf := make([]byte, 1<<20), make([]byte, 16<<10)
	b.ReportAllocs()
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		r, body := TakeBody(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", bytes.NewReader(data)))
		for err := body.Attach(r); err == nil; {
			_, err = r.Body.Read(buf)
		}
		body.Close()
	}
}
