package state

import (
	"iter"
	"slices"
	"time"
)

// Bounds on a team's build cache. Changing one changes what a stored log means.
const (
	// LayerKeptFor and UploadKeptFor count from the last use.
	LayerKeptFor  = 7 * 24 * time.Hour
	UploadKeptFor = 24 * time.Hour
	// MaxCached is the number of a team's layers and uploads. Those that expire soonest make room.
	MaxCached = 4096
)

// Cached keeps a capture for later builds of one team: the disk after a step, or an upload.
type Cached struct {
	Team    string `json:"team"`
	Key     string `json:"key"`
	Capture string `json:"capture"`
	// Templates holds the IDs of those whose builds have used a layer, which goes with the last of them.
	Templates []string  `json:"templates,omitempty"`
	ExpiresAt time.Time `json:"expires_at"`
}

// UploadKey returns the key of the upload that a client names so.
func UploadKey(name string) string { return "upload " + name }

var cached = table[Cached]{name: "cached", id: func(c *Cached) string { return key(c.Team, c.Key) }, indexes: map[string]func(*Cached) []string{
	byCapture:  func(c *Cached) []string { return []string{c.Capture} },
	byTemplate: func(c *Cached) []string { return c.Templates },
	byDeadline: func(c *Cached) []string { return []string{timeKey(c.ExpiresAt)} },
}}

// Cached returns one of the team's layers or uploads.
func (v TemplateView) Cached(team, name string) (Cached, bool) {
	return cached.first(v.txn, byID, key(team, name))
}

// CachedByExpiry yields every team's layers and uploads, soonest to expire first.
func (v TemplateView) CachedByExpiry() iter.Seq[Cached] { return cached.under(v.txn, byDeadline, "") }

func (tx *tx) putCached(c Cached) {
	if old, ok := tx.view().Templates().Cached(c.Team, c.Key); ok {
		tx.dropped = append(tx.dropped, old.Capture)
		c.Templates = slices.Compact(slices.Sorted(slices.Values(slices.Concat(old.Templates, c.Templates))))
	}
	cached.put(tx.txn, c)
}

func (tx *tx) deleteCached(c Cached) {
	tx.dropped = append(tx.dropped, c.Capture)
	cached.delete(tx.txn, c)
}

func (tx *tx) trimCache(team string) {
	all := slices.Collect(cached.under(tx.txn, byID, team+"/"))
	if len(all) > MaxCached {
		slices.SortStableFunc(all, func(a, b Cached) int { return a.ExpiresAt.Compare(b.ExpiresAt) })
		for _, c := range all[:len(all)-MaxCached] {
			tx.deleteCached(c)
		}
	}
}

// releaseCache drops the layers that no other template has used.
func (tx *tx) releaseCache(templateID string) {
	for _, c := range slices.Collect(cached.where(tx.txn, byTemplate, templateID)) {
		if c.Templates = slices.DeleteFunc(slices.Clone(c.Templates), func(id string) bool { return id == templateID }); len(c.Templates) == 0 {
			tx.deleteCached(c)
		} else {
			cached.put(tx.txn, c)
		}
	}
}

// AddUpload records an upload, in place of any earlier one with that name.
type AddUpload struct {
	Name    string  `json:"name"`
	Capture Capture `json:"capture"`
}

func (c AddUpload) apply(tx *tx) error {
	tx.addCapture(c.Capture)
	tx.putCached(Cached{Team: c.Capture.Team, Key: UploadKey(c.Name), Capture: c.Capture.ID, ExpiresAt: c.Capture.CreatedAt.Add(UploadKeptFor)})
	tx.trimCache(c.Capture.Team)
	return nil
}

// HoldForBuild keeps captures until a build's try ends, and records or renews entries of the cache.
type HoldForBuild struct {
	TemplateID string `json:"template_id"`
	BuildID    string `json:"build_id"`
	// New holds the captures that have no record yet.
	New []Capture `json:"new,omitempty"`
	// Hold names captures besides those of Cached.
	Hold   []string `json:"hold,omitempty"`
	Cached []Cached `json:"cached,omitempty"`
}

func (c HoldForBuild) apply(tx *tx) error {
	t, err := tx.building(c.TemplateID, c.BuildID)
	if err != nil {
		return err
	}
	for _, capture := range c.New {
		tx.addCapture(capture)
	}
	held := slices.Concat(t.Attempt.Holds, c.Hold)
	for _, entry := range c.Cached {
		held = append(held, entry.Capture)
		tx.putCached(entry)
	}
	for _, id := range held {
		if err := tx.needCapture(id); err != nil {
			return err
		}
	}
	slices.Sort(held)
	t.Attempt.Holds = slices.Compact(held)
	tx.putTemplate(t)
	tx.trimCache(t.Team)
	return nil
}

// ExpireCached drops the layers and uploads whose time has come.
type ExpireCached struct {
	At time.Time `json:"at"`
}

func (c ExpireCached) apply(tx *tx) error {
	for {
		first, ok := cached.first(tx.txn, byDeadline+"_prefix", "")
		if !ok || first.ExpiresAt.After(c.At) {
			return nil
		}
		tx.deleteCached(first)
	}
}
