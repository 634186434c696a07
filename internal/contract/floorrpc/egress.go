package floorrpc

import "time"

// EgressWay is a way from a guest to a server that `warren bench egress` times.
type EgressWay string

// The ways.
const (
	// DirectTLS and DirectHTTP take the kernel's path.
	DirectTLS  EgressWay = "floor_tls"
	DirectHTTP EgressWay = "floor_http"
	// NamedTLS and NamedHTTP go to a name that a rule allows.
	NamedTLS  EgressWay = "tls"
	NamedHTTP EgressWay = "http"
	// OpenedTLS goes to a name whose requests get a secret in a header.
	OpenedTLS EgressWay = "opened"
)

// EgressTrial is a line of the standard input of `warren-hostd egress-trials`.
type EgressTrial struct {
	Way      EgressWay `json:"way"`
	Requests int       `json:"requests"`
	MiB      int       `json:"mib"`
}

// EgressResult is the line that answers an EgressTrial.
type EgressResult struct {
	// Connect is the time of a request that makes a connection, and Request the mean of those that follow on it.
	Connect  time.Duration `json:"connect"`
	Request  time.Duration `json:"request"`
	Download time.Duration `json:"download"`
	Upload   time.Duration `json:"upload"`
}
