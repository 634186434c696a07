package hostrpc

import "time"

// CaptureRef names a capture. IDs are 1 to 64 lower-case letters and digits.
type CaptureRef struct {
	Capture string `json:"capture"`
}

// CaptureList names several captures.
type CaptureList struct {
	Captures []string `json:"captures"`
	// Durable tells Forget that they live on in the store, so slots that wait for them may stay.
	Durable bool `json:"durable,omitempty"`
}

// VerifyResult is the reply of Verify.
type VerifyResult struct {
	Layers   int       `json:"layers"`
	Bytes    int64     `json:"bytes"`
	Problems []Problem `json:"problems,omitempty"`
}

// Problem is one missing or damaged object.
type Problem struct {
	Capture string `json:"capture"`
	Object  string `json:"object"`
	Message string `json:"message"`
}

// Collection names one pass of garbage collection, which has four steps:
//
//  1. BeginCollection on every host. One of them, the sweeper, lists the store.
//  2. Read the durable captures from Raft, linearizably.
//  3. Pins on every host.
//  4. Sweep on the sweeper.
//
// At the instant of step 2, whatever is in use is either recorded in Raft or held by a host, and
// step 3 covers that instant. The rest can never come into use again: a command that refers to a
// capture fails once the capture's record is gone, and names are never reused. If any host fails
// a step, the pass is abandoned.
type Collection struct {
	ID string `json:"id"`
}

// BeginCollectionRequest is the argument of BeginCollection.
type BeginCollectionRequest struct {
	Collection
	Sweeper bool `json:"sweeper,omitempty"`
}

// PinList names what must be kept on a host's account.
type PinList struct {
	Captures []string `json:"captures,omitempty"`
	Layers   []string `json:"layers,omitempty"`
}

// SweepRequest is the argument of Sweep.
type SweepRequest struct {
	Collection
	// Roots are the durable captures. Nothing is deleted if one's manifest cannot be read.
	Roots []string `json:"roots"`
	// Pins is the union of all hosts' pins.
	Pins PinList `json:"pins"`
	// Grace is how long before Now a sweep must have first found an object unreferenced, for this one
	// to delete it. With none, all that is unreferenced is deleted. Now is by the leader's clock.
	Grace time.Duration `json:"grace,omitempty"`
	Now   time.Time     `json:"now,omitzero"`
	// HostsLostAt has a time for each lost host that may yet hand in what it had. Such a host cannot
	// name the layers that it has uploaded, so all that the first sweep after that time found is kept.
	HostsLostAt []time.Time `json:"hosts_lost_at,omitempty"`
}

// SweepResult is the reply of Sweep.
type SweepResult struct {
	Objects int   `json:"objects"`
	Bytes   int64 `json:"bytes"`
	// Due is when the first grace period of what was kept ends. It is zero if nothing was kept.
	Due time.Time `json:"due,omitzero"`
}

// Plus returns the result of both sweeps together.
func (r SweepResult) Plus(other SweepResult) SweepResult {
	if r.Due.IsZero() || !other.Due.IsZero() && other.Due.Before(r.Due) {
		r.Due = other.Due
	}
	return SweepResult{r.Objects + other.Objects, r.Bytes + other.Bytes, r.Due}
}
