package client

import (
	"context"
	"net/http"
	"time"
)

// CauseOutOfMemory selects, in a [RecordFilter], the sandboxes in which a process was killed for lack
// of memory, whether and however they have ended.
const CauseOutOfMemory = "oom"

// Record is what a sandbox was and what it used. It outlives the sandbox, by default for 7 days.
type Record struct {
	ID           string       `json:"id"`
	Team         string       `json:"team"`
	TemplateID   string       `json:"template_id"`
	TemplateName string       `json:"template_name,omitempty"`
	State        SandboxState `json:"state"`
	// ParentID is the sandbox that this one is a fork of, or the snapshot that it was created from.
	ParentID string `json:"parent_id,omitempty"`
	// Host is the ID of the host that runs the sandbox, or last did.
	Host      string            `json:"host,omitempty"`
	CPUCount  int               `json:"cpu_count"`
	MemoryMB  int               `json:"memory_mb"`
	DiskMB    int               `json:"disk_mb"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	CreatedAt time.Time         `json:"created_at"`
	// End is set in the state SandboxEnded. Here its cause can also be "deleted".
	End *SandboxEnd `json:"end,omitempty"`

	// RunningSeconds leaves out the time spent paused.
	RunningSeconds float64 `json:"running_seconds"`
	CPUSeconds     float64 `json:"cpu_seconds"`
	// PeakMemoryMB is the most memory that the guest was seen to use, without its page cache.
	PeakMemoryMB int `json:"peak_memory_mb"`
	// Commands counts those that were started. [Client.SandboxLog] lists them.
	Commands int `json:"commands"`
	// OOMKills counts the kills for lack of memory. OOMCommand is the command that the last one hit, which is text from the guest.
	OOMKills   int    `json:"oom_kills"`
	OOMCommand string `json:"oom_command,omitempty"`
	// Missing says, for people, what the record lacks. It is empty if the record is whole.
	Missing []string `json:"missing,omitempty"`
}

// Record returns the record of a sandbox in any state, also after a delete.
//
// GET /warren/v1/records/{id}, 200.
func (c *Client) Record(ctx context.Context, id string) (Record, error) {
	return call[Record](ctx, c, http.MethodGet, at("records", id), nil)
}

// RecordFilter selects a page of records.
type RecordFilter struct {
	// SandboxFilter means the same as in a listing, except that States defaults to all.
	SandboxFilter
	// Cause is "deleted", "timeout", "workload", "platform" or [CauseOutOfMemory].
	Cause string
}

// RecordPage is a page of records. Only an empty NextToken marks the last page: a search that has
// passed over many records returns a short or an empty one.
type RecordPage struct {
	Items     []Record `json:"items"`
	NextToken string   `json:"next_token,omitempty"`
	// Missing says, for people, which records the search could not see. Show it along with the items.
	Missing []string `json:"missing,omitempty"`
}

// Records searches the records of running, paused and ended sandboxes, newest first.
//
// GET /warren/v1/records?state=&template=&metadata=&cause=&older_than=&team=&all_teams=&limit=&next_token=, 200.
func (c *Client) Records(ctx context.Context, f RecordFilter) (RecordPage, error) {
	return call[RecordPage](ctx, c, http.MethodGet, f.query(at("records")).with("cause", f.Cause), nil)
}

// LineageNode is a sandbox or a snapshot in the tree of forks. A snapshot's parent is the sandbox that
// was captured. A sandbox's is the sandbox that it is a fork of, or the snapshot that it was created from.
type LineageNode struct {
	ID string `json:"id"`
	// Kind is "sandbox" or "snapshot".
	Kind string `json:"kind"`
	// State is "running", "paused" or "ended" for a sandbox, and "stored" or "deleted" for a snapshot. It is
	// "forgotten" for an ancestor whose record is no longer kept, which has only ID, Kind and HasChildren.
	State string `json:"state"`
	// ParentID is empty at the root.
	ParentID string `json:"parent_id,omitempty"`
	// Name is a snapshot's name, or the name of a sandbox's template.
	Name      string            `json:"name,omitempty"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	CreatedAt time.Time         `json:"created_at,omitzero"`
	// End is set for an ended sandbox and a deleted snapshot.
	End         *SandboxEnd `json:"end,omitempty"`
	HasChildren bool        `json:"has_children"`
}

// LineagePage is a page of the tree's nodes.
type LineagePage struct {
	Items     []LineageNode `json:"items"`
	NextToken string        `json:"next_token,omitempty"`
	// Missing is as in [RecordPage].
	Missing []string `json:"missing,omitempty"`
}

// Lineage returns a sandbox or a snapshot, by its ID, and then its ancestors, nearest first. Ended and
// deleted ones are included. A page has up to 100.
//
// GET /warren/v1/lineage/{id}?limit=&next_token=, 200.
func (c *Client) Lineage(ctx context.Context, id, nextToken string) (LineagePage, error) {
	return call[LineagePage](ctx, c, http.MethodGet, at("lineage", id).paged(0, nextToken), nil)
}

// Children returns a page of the forks and snapshots of a sandbox, or of the sandboxes that were created
// from a snapshot, newest first. Ended and deleted ones are included.
//
// GET /warren/v1/lineage/{id}/children?limit=&next_token=, 200.
func (c *Client) Children(ctx context.Context, id, nextToken string) (LineagePage, error) {
	return call[LineagePage](ctx, c, http.MethodGet, at("lineage", id, "children").paged(0, nextToken), nil)
}
