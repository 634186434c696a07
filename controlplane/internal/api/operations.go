package api

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/sandboxes"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// This file holds the steps that both APIs share once they have decoded a request.

func (a *api) create(r request, source string, settings state.Settings, uniqueMetadata string) (state.Sandbox, error) {
	if err := a.admitForward(r, source, settings.Egress.Forward); err != nil {
		return state.Sandbox{}, err
	}
	req := sandboxes.CreateRequest{Team: r.team, Source: cmp.Or(source, state.BaseTemplate), Settings: settings, UniqueMetadata: uniqueMetadata}
	if key := r.Header.Get("Idempotency-Key"); key != "" {
		if !idempotencyKeyPattern.MatchString(key) {
			return state.Sandbox{}, invalidf("Idempotency-Key must be 1 to 255 printable ASCII characters, without spaces")
		}
		// The meaning is hashed, not the bytes, so that a retry may order its keys differently.
		meaning, err := json.Marshal([]any{req.Source, settings})
		if err != nil {
			return state.Sandbox{}, err
		}
		req.IdempotencyKey, req.RequestHash = key, ids.Hash(string(meaning))
	}
	sb, err := r.leader.Sandboxes.Create(r.Context(), req)
	r.made(sb.ID)
	return sb, err
}

func fork(r request, count int, timeout time.Duration) ([]sandboxes.Child, error) {
	children, err := r.leader.Sandboxes.Fork(r.Context(), r.team, r.param("id"), count, timeout)
	for _, c := range children {
		if c.Err == nil {
			r.made(c.Sandbox.ID)
		} else {
			countFailedStart(r, c.Err)
		}
	}
	return children, err
}

// setTimeout takes a pointer because a missing timeout must not be read as "end it now".
func setTimeout(r request, field string, n *int) (state.Sandbox, error) {
	if n == nil {
		return state.Sandbox{}, invalidf("%s is missing", field)
	}
	timeout, err := seconds(field, *n)
	if err != nil {
		return state.Sandbox{}, err
	}
	return r.leader.Sandboxes.SetTimeout(r.Context(), r.team, r.param("id"), timeout)
}

func takeSnapshot(r request, name string, diskOnly bool) (state.Snapshot, error) {
	if name != "" {
		if err := checkName(name); err != nil {
			return state.Snapshot{}, err
		}
	}
	s, err := r.leader.Sandboxes.Snapshot(r.Context(), r.team, r.param("id"), name, diskOnly)
	r.made(s.ID)
	return s, err
}
