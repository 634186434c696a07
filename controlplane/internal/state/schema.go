package state

import (
	"slices"
)

// Names of indexes.
const (
	byBuilding    = "building"
	byCapture     = "capture"
	byCheckpoint  = "checkpoint"
	byCreation    = "creation"
	byDeadline    = "deadline"
	byEnd         = "end"
	byHash        = "hash"
	byHost        = "host"
	byIdempotency = "idempotency"
	byName        = "name"
	byParent      = "parent"
	byPending     = "pending"
	byPhase       = "phase"
	byPolicy      = "policy"
	byRules       = "rules"
	byTemplate    = "template"
)

// The names of tables are part of the snapshot format. Indexes are not.
var (
	clusters = table[Cluster]{name: "cluster", id: func(c *Cluster) string { return c.ID }}
	hosts    = table[Host]{name: "host", id: func(h *Host) string { return h.ID }, indexes: map[string]func(*Host) []string{
		byPhase: func(h *Host) []string { return []string{string(h.Standing)} },
	}}

	captures = table[Capture]{name: "capture", codec: newCodec[Capture](), id: func(c *Capture) string { return c.ID }, indexes: map[string]func(*Capture) []string{
		byHost:    func(c *Capture) []string { return keyIf(!c.Lost, c.Holder) },
		byContent: func(c *Capture) []string { return []string{c.Image} },
		bySize:    (*Capture).sizeKeys,
		byUse:     (*Capture).useKeys,
	}}

	templates = table[Template]{name: "template", id: func(t *Template) string { return t.ID }, indexes: map[string]func(*Template) []string{
		byName:     func(t *Template) []string { return keyIf(true, t.Team, t.Name) },
		byCapture:  func(t *Template) []string { return t.captures() },
		byBuilding: func(t *Template) []string { return keyIf(t.Building(), t.ID) },
	}}

	pools = table[Pool]{name: "pool", id: func(p *Pool) string { return p.ID }, indexes: map[string]func(*Pool) []string{
		byName:     func(p *Pool) []string { return keyIf(true, p.Team, p.Name) },
		byTemplate: func(p *Pool) []string { return keyIf(true, p.TemplateID, p.Team) },
		byPolicy:   func(p *Pool) []string { return []string{p.PolicyID} },
		byRules:    func(p *Pool) []string { return keyIf(!p.Rules().none(), p.Team) },
	}}

	policies = table[Policy]{name: "policy", id: func(p *Policy) string { return p.ID }, indexes: map[string]func(*Policy) []string{
		byName: func(p *Policy) []string { return keyIf(true, p.Team, p.Name) },
	}}

	sandboxes = table[Sandbox]{name: "sandbox", codec: newCodec[Sandbox](), id: func(s *Sandbox) string { return s.ID }, indexes: map[string]func(*Sandbox) []string{
		byCapture:     func(s *Sandbox) []string { return []string{s.Capture, s.Fallback} },
		byPending:     func(s *Sandbox) []string { return keyIf(s.Displaced, s.ID) },
		byParent:      func(s *Sandbox) []string { return []string{s.Snapshot} },
		byHost:        (*Sandbox).hostKeys,
		byLineage:     (*Sandbox).lineageKeys,
		byToken:       func(s *Sandbox) []string { return keyIf(s.Phase == Running || s.Phase == Paused, s.AccessToken) },
		byPhase:       (*Sandbox).phaseKeys,
		byCreation:    func(s *Sandbox) []string { return keyIf(s.Phase != Warm, s.Team, timeKey(s.CreatedAt), s.ID) },
		byDeadline:    func(s *Sandbox) []string { return keyIf(s.Awake(), timeKey(s.Deadline)) },
		byEnd:         func(s *Sandbox) []string { return keyIf(s.Phase == Ended, timeKey(s.End.At)) },
		byRetention:   retentionKeys,
		byOrigin:      (*Sandbox).originKeys,
		byIdempotency: func(s *Sandbox) []string { return keyIf(s.IdempotencyKey != "", s.Team, s.IdempotencyKey) },
	}}

	snapshots = table[Snapshot]{name: "snapshot", codec: newCodec[Snapshot](), id: func(s *Snapshot) string { return s.ID }, indexes: map[string]func(*Snapshot) []string{
		byCapture:    func(s *Snapshot) []string { return []string{s.Capture} },
		byParent:     func(s *Snapshot) []string { return []string{s.Parent} },
		byName:       func(s *Snapshot) []string { return keyIf(s.Name != "" && !s.Pending, s.Team, s.Name) },
		byCreation:   func(s *Snapshot) []string { return keyIf(!s.Pending, s.Team, timeKey(s.CreatedAt), s.ID) },
		byLineage:    (*Snapshot).lineageKeys,
		byCheckpoint: func(s *Snapshot) []string { return keyIf(s.PolicyID != "", s.SandboxID, timeKey(s.CreatedAt)) },
		byPending:    func(s *Snapshot) []string { return keyIf(s.Pending, s.ID) },
		byOrigin:     (*Snapshot).originKeys,
		byDeadline:   func(s *Snapshot) []string { return keyIf(!s.ExpiresAt.IsZero(), timeKey(s.ExpiresAt)) },
	}}

	// counters follow from the other tables, and are not stored.
	counters = table[counter]{name: "counter", codec: counterCodec{}, id: func(c *counter) string { return c.key }}

	storedTables = []anyTable{clusters, teams, auditRuns, imageTable{}, imageLayers, dockerImages, registryLogins, secretsKeys, secrets, hosts, keys, captures, cached, templates, formerNames, pools, formerPools, policies, sandboxTable{}, stranded, snapshots, volumes, nodes, removals, joinTokens, backups}
)

type counter struct {
	key string
	n   int
}

const endedCounter = "ended"

// phaseKeys puts a pool's running sandboxes in the order in which their checkpoints fall due.
func (s *Sandbox) phaseKeys() []string {
	order := ""
	if s.Phase == Running {
		order = timeKey(s.CheckpointedAt)
	}
	return keyIf(s.Phase != Ended, string(s.Phase), s.Team, s.TemplateID, order)
}

// counterKey names the counter that the sandbox is counted in.
func (s Sandbox) counterKey() string {
	if s.Phase == Ended {
		return endedCounter
	}
	return key(string(s.Phase), s.Team, s.TemplateID)
}

// captures lists the captures that the template refers to.
func (t Template) captures() []string {
	ids := slices.Concat(t.Active.Captures, t.Attempt.Holds)
	if t.Attempt.From != "" {
		ids = append(ids, t.Attempt.From)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}
