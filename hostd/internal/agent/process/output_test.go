package process

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"github.com/warren-vm/warren/internal/contract/envd"
)

func readAll(t *testing.T, r *reader) (got [2][]byte) {
	for {
		next, last, err := r.peek()
		if err != nil {
			t.Fatal(err)
		}
		got[next.kind] = append(got[next.kind], next.data...)
		r.advance(len(next.data))
		if last {
			return got
		}
		if len(next.data) == 0 {
			<-r.wake
		}
	}
}

func TestLoneReaderPacesTheCommandAndMissesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := newOutput()
		r, _ := o.attach(0)
		var want [2][]byte
		go func() {
			source := rand.NewChaCha8([32]byte{})
			random := rand.New(source)
			for range 2000 {
				k, data := kind(random.IntN(2)), make([]byte, 1+random.IntN(1<<random.IntN(17)))
				_, _ = source.Read(data)
				want[k] = append(want[k], data...)
				o.write(k, data)
			}
			o.close()
		}()
		synctest.Wait()
		if o.closed || o.head > windowBytes+chunkBytes {
			t.Fatalf("the command ran %d bytes ahead of its only reader", o.head)
		}
		got := readAll(t, r)
		if !bytes.Equal(got[stdout], want[stdout]) || !bytes.Equal(got[stderr], want[stderr]) {
			t.Error("the reader got other bytes than were written")
		}
	})
}

func TestCommandGoesOnWhenItsStalledReaderLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := newOutput()
		r, _ := o.attach(0)
		const total = 50 * chunkBytes
		go func() {
			for range total / chunkBytes {
				o.write(stdout, make([]byte, chunkBytes))
			}
			o.close()
		}()
		synctest.Wait()
		r.detach()
		synctest.Wait()
		if _, err := o.attach(0); !errors.Is(err, envd.OutOfRange) {
			t.Errorf("resuming at dropped output gave %v", err)
		}
		late, _ := o.attach(unsent)
		start := late.offset
		if got := len(readAll(t, late)[stdout]); got != replayBytes || start != total-replayBytes {
			t.Errorf("the replay has %d bytes from %d", got, start)
		}
	})
}

func TestTinyAlternatingWritesStayBounded(t *testing.T) {
	o := newOutput()
	for i := range 100_000 {
		o.write(kind(i%2), []byte{0})
	}
	if len(o.chunks) > replayBytes/chunkOverhead {
		t.Errorf("%d chunks are kept", len(o.chunks))
	}
}
