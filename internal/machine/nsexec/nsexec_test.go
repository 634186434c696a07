package nsexec

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestThreadIsNeverTheMainOneAndEnds(t *testing.T) {
	for range 200 {
		var tid int
		want := errors.New("from f")
		if err := Do(func() error { tid = unix.Gettid(); return want }); !errors.Is(err, want) {
			t.Fatalf("got %v, want f's error", err)
		}
		if tid == unix.Getpid() {
			t.Fatal("f ran on the main thread")
		}
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
			if _, err := os.Stat(fmt.Sprintf("/proc/self/task/%d", tid)); err != nil {
				break
			}
			if time.Now().After(deadline) {
				t.Fatalf("thread %d lives on", tid)
			}
		}
	}
}
