package floorrpc

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/trace"
)

// `warren bench vmm` talks to the process
//
//	warren-hostd tiny-guests --data-dir DIR [--assets-dir D] [--block B]
//
// in lines of JSON. That process first prints a TinyHost. It then answers each TinyTrial on its standard
// input with a TinyResult, and exits at the end of the input.

// TinyHost describes what the trials run on.
type TinyHost struct {
	Class hostrpc.Class `json:"class"`
	PVM   bool          `json:"pvm,omitempty"`
	// SlowCaptures says why captures cannot take the fastest way, if they cannot.
	SlowCaptures string `json:"slow_captures,omitempty"`
	MemoryMiB    int    `json:"memory_mib"`
}

// TinyTrial takes a new guest through a start, a pause, a resume, two checkpoints and another resume.
type TinyTrial struct {
	TinyCase
	// Floor uses bare Firecracker on files in memory, in place of Warren.
	Floor bool `json:"floor,omitempty"`
}

// TinyCase says which pages the guest changes after each restore.
type TinyCase struct {
	GuestMiB int `json:"guest_mib"`
	// Runs of RunPages pages each, with GapPages between them.
	Runs     int `json:"runs"`
	RunPages int `json:"run_pages"`
	GapPages int `json:"gap_pages"`
}

// TinyResult is the outcome of a trial.
type TinyResult struct {
	Steps []TinyStep `json:"steps"`
	// BusyStarts counts the times that the machine did not become quiet before a step.
	BusyStarts int `json:"busy_starts"`
}

// TinyStep is one timed step.
type TinyStep struct {
	Name    string        `json:"name"`
	Elapsed time.Duration `json:"elapsed"`
	Phases  []trace.Phase `json:"phases,omitempty"`
}
