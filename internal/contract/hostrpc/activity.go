package hostrpc

import (
	"cmp"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// TakeActivity returns what the host has seen its VMs do, oldest first. The host keeps each item, also across
// its own restart and after the VM has gone, until a later call says that Raft has it. It is safe to repeat.
const TakeActivity rpc.Method[ActivityRequest, ActivityReply] = "/host/v1/take-activity"

// CPUInterval is how often a host tells, unasked, of a VM that only uses the CPU.
const CPUInterval = 5 * time.Minute

// ActivityRequest is the argument of TakeActivity.
type ActivityRequest struct {
	// Recorded is the Seq of the last item that Raft has.
	Recorded uint64 `json:"recorded,omitempty"`
	// Fresh names VMs that the host must look at first.
	Fresh []VM `json:"fresh,omitempty"`
	// Flush asks also for the CPU time that the host would tell of later, of that many VMs. Those with the most come first.
	Flush int `json:"flush,omitempty"`
}

// ActivityReply is the reply of TakeActivity.
type ActivityReply struct {
	Items []Activity `json:"items,omitempty"`
	// More says that further items are waiting.
	More bool `json:"more,omitempty"`
	// Idle says that the host has no VM and no further item, so it will tell of nothing until it starts another VM.
	Idle bool `json:"idle,omitempty"`
	// UntoldCPUMillis is the CPU time that Flush has left out.
	UntoldCPUMillis int64 `json:"untold_cpu_ms,omitempty"`
	// Now is the time on the host's clock, which the items' spans go by.
	Now time.Time `json:"now"`
}

// Activity is what one VM has done since its last item. The control plane stores it as it is, so fields are
// only added.
type Activity struct {
	// Seq rises with each of a host's items.
	Seq uint64 `json:"seq,omitempty"`
	VM
	Totals Totals    `json:"totals,omitzero"`
	CPU    []CPUSpan `json:"cpu,omitempty"`
	Events []Event   `json:"events,omitempty"`
	// Omitted counts the events that came too fast to be kept.
	Omitted int `json:"omitted,omitempty"`
	// Egress holds the lines that are new or have changed.
	Egress []EgressLine `json:"egress,omitempty"`
	// Final marks the VM's last item. Unread says that its guest could not be asked for its last events.
	Final  bool `json:"final,omitempty"`
	Unread bool `json:"unread,omitempty"`
	// Untold is a period of which some CPU time will never be told. In an item without a VM, that of any of the host's.
	Untold Period `json:"untold,omitzero"`
}

// Period lies between two times, in milliseconds since 1970. The zero value is none.
type Period struct {
	From int64 `json:"from"`
	To   int64 `json:"to"`
}

// Cover returns the shortest period that holds both.
func (p Period) Cover(other Period) Period {
	if p == (Period{}) || other == (Period{}) {
		return cmp.Or(p, other)
	}
	return Period{min(p.From, other.From), max(p.To, other.To)}
}

// Totals cover a VM from its start.
type Totals struct {
	CPUMillis     int64 `json:"cpu_ms,omitempty"`
	PeakMemoryMiB int   `json:"peak_mib,omitempty"`
	Commands      int   `json:"commands,omitempty"`
	OOMKills      int   `json:"oom_kills,omitempty"`
	// OOMCommand is the last command that is known to have been hit.
	OOMCommand string `json:"oom_command,omitempty"`
}

// CPUSpan is CPU time that was used at a roughly even rate. From and To are in milliseconds since 1970.
type CPUSpan struct {
	From   int64 `json:"from"`
	To     int64 `json:"to"`
	Millis int64 `json:"ms"`
}

// Since returns the CPU time of the part of the span from t on, in milliseconds.
func (s CPUSpan) Since(t time.Time) float64 {
	switch at := t.UnixMilli(); {
	case at <= s.From:
		return float64(s.Millis)
	case at >= s.To:
		return 0
	default:
		return float64(s.Millis) * float64(s.To-at) / float64(s.To-s.From)
	}
}

// CaptureSize says how much data a capture of a sandbox holds beyond its template's, before compression.
type CaptureSize struct {
	Bytes int64 `json:"bytes,omitempty"`
	// AddedBytes is the part that the capture which the VM last started from or made does not have.
	AddedBytes int64 `json:"added_bytes,omitempty"`
}

// Subject returns the line without what changes, and so tells it from the other lines of its log.
func (l EgressLine) Subject() EgressLine {
	l.At, l.Count, l.SentBytes, l.ReceivedBytes = time.Time{}, 0, 0, 0
	return l
}
