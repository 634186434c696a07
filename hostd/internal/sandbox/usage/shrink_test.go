package usage

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// busySecond is the item of a VM that has used half a CPU in that second since 1970.
func busySecond(sandbox string, second int64) line {
	return line{Item: &hostrpc.Activity{
		VM: hostrpc.VM{Sandbox: sandbox, Epoch: 1}, CPU: []hostrpc.CPUSpan{{From: second * 1000, To: second*1000 + 1000, Millis: 500}},
		Events: []hostrpc.Event{{At: time.Unix(second, 0), Command: "work"}},
	}}
}

func TestAFullOutboxMergesUsageAndCountsNoneTwice(t *testing.T) {
	const seconds, most = 2000, 32 << 10
	path := filepath.Join(t.TempDir(), "activity")
	o := open(t, path)
	for second := range int64(10) {
		o.add(busySecond("one", second))
	}
	// Raft commits these, but the host never learns of it, and restarts.
	items := take(t, o, hostrpc.ActivityRequest{})
	o = open(t, path)
	o.maxBytes = most
	for second := int64(10); second < seconds; second++ {
		o.add(busySecond([]string{"one", "two"}[second%2], second))
		if o.waitingBytes > most {
			t.Fatalf("%d bytes are waiting", o.waitingBytes)
		}
	}
	items = append(items, take(t, open(t, path), hostrpc.ActivityRequest{Recorded: items[9].Seq})...)
	var millis, events int64
	for i, item := range items {
		for _, span := range item.CPU {
			millis += span.Millis
		}
		if events += int64(len(item.Events) + item.Omitted); i > 0 && item.Seq <= items[i-1].Seq || item.Untold != (hostrpc.Period{}) {
			t.Errorf("item %d is %+v", i, item)
		}
	}
	if millis != 500*seconds || events != seconds {
		t.Errorf("the items have %d ms and account for %d events, want %d and %d", millis, events, 500*seconds, seconds)
	}
}

func TestAnOutboxWithTooManyVMsSaysWhatItDropped(t *testing.T) {
	const vms = 1000
	o := open(t, filepath.Join(t.TempDir(), "activity"))
	o.maxBytes = 32 << 10
	for i := range int64(vms) {
		o.add(busySecond(fmt.Sprint("vm", i), 1+i))
	}
	items := take(t, o, hostrpc.ActivityRequest{})
	if want := (hostrpc.Period{From: 1000, To: items[1].CPU[0].From}); items[0].Untold != want || items[0].Sandbox != "" || o.waitingBytes > o.maxBytes {
		t.Errorf("the first of %d bytes of items is %+v, want the period %v", o.waitingBytes, items[0], want)
	}
}
