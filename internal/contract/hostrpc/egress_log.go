package hostrpc

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"time"
)

// MaxEgressLines bounds the allowed lines in the egress log of one run of a sandbox, and so the denied ones.
const MaxEgressLines = 256

// EgressLine sums up a guest's traffic to one destination that had one outcome. A log adds to its lines
// and drops none, so a guest cannot push a visit out of it by making more.
type EgressLine struct {
	// At is the time of the first attempt. Of traffic that the kernel forwards, it is that of the last packet.
	At time.Time `json:"at"`
	// Protocol is "tls", "http", "tcp", "udp", "icmp", "dns" for a refused lookup, or "ip" for any other. It is empty
	// in the line that stands for all destinations beyond MaxEgressLines, and in one whose Reason says that lines are missing.
	Protocol string `json:"protocol,omitempty"`
	// Name is what the guest asked for. It holds only letters, digits and "-_.".
	Name string `json:"name,omitempty"`
	// Address is empty if the proxy looked Name up itself.
	Address string `json:"address,omitempty"`
	Port    int    `json:"port,omitempty"`
	Denied  bool   `json:"denied,omitempty"`
	// Reason says why the traffic was denied, or why it failed although it was allowed. No part of it is the guest's.
	Reason string `json:"reason,omitempty"`
	// Count is the number of attempts. The kernel counts only the packets that it refuses.
	Count         int64 `json:"count,omitempty"`
	SentBytes     int64 `json:"sent_bytes,omitempty"`
	ReceivedBytes int64 `json:"received_bytes,omitempty"`
}

// String returns the line as people read it, without its time.
func (l EgressLine) String() string {
	if l.Protocol == "" && l.Reason != "" {
		return l.Reason
	}
	text := "allowed "
	if l.Denied {
		text = "denied "
	}
	target := cmp.Or(l.Name, l.Address, "further destinations")
	if l.Port != 0 {
		target = net.JoinHostPort(target, strconv.Itoa(l.Port))
	}
	if l.Protocol != "" {
		text += l.Protocol + " "
	}
	if text += target; l.Name != "" && l.Address != "" {
		text += " at " + l.Address
	}
	if l.Count > 1 {
		text += fmt.Sprintf(", %d times", l.Count)
	}
	if l.SentBytes+l.ReceivedBytes > 0 {
		text += fmt.Sprintf(", %d bytes sent, %d received", l.SentBytes, l.ReceivedBytes)
	}
	if l.Reason != "" {
		text += ": " + l.Reason
	}
	return text
}
