package api

import (
	"encoding/json"
	"time"
)

// E2B's bounds on a retention, in seconds. The least keeps a number that was meant as hours or days from
// deleting a sandbox at once.
const (
	minRetentionSeconds = 60 * 60
	maxRetentionSeconds = 100 * 365 * 24 * 60 * 60
)

const retentionField = "pausedRetentionSeconds"

// readRetention turns a retention that was left out, or is null, into 0.
func readRetention(seconds *int) (time.Duration, error) {
	if seconds == nil {
		return 0, nil
	}
	return time.Duration(*seconds) * time.Second, checkRange(retentionField, *seconds, minRetentionSeconds, maxRetentionSeconds)
}

func (a e2bAPI) e2bSetRetention(r request) (reply, error) {
	data, err := r.body()
	if err != nil {
		return reply{}, err
	}
	var seconds *int
	if err := (fields{retentionField: &seconds}).decode(data, ""); err != nil {
		return reply{}, err
	}
	// Null removes the retention, and a missing field must not.
	var given map[string]json.RawMessage
	if json.Unmarshal(data, &given) != nil || given[retentionField] == nil {
		return reply{}, invalidf("%s is missing; give null to keep the sandbox until it is deleted", retentionField)
	}
	retention, err := readRetention(seconds)
	if err != nil {
		return reply{}, err
	}
	_, err = r.leader.Sandboxes.SetPausedRetention(r.Context(), r.team, r.param("id"), retention)
	return noContent, err
}
