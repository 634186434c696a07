package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// deleteChunk is how many candidates are deleted together. A sweep that fails has still finished the earlier chunks.
const deleteChunk = 10_000

// sweep is one call of Sweep.
type sweep struct {
	*ledger
	hostrpc.SweepRequest
	// pinned holds the names of the captures and layers that hosts have, and the layers of those captures.
	pinned map[string]bool
	// newLosses are the hosts whose loss no earlier sweep knew.
	newLosses []string

	// manifests and others name the candidates to delete.
	manifests, others []string
	result            hostrpc.SweepResult
}

func (s *sweep) run(ctx context.Context) error {
	if collector, err := s.store.Collector(ctx); err != nil {
		return err
	} else if collector != s.collector {
		return rpc.Errorf(rpc.NotFound, "the session is from before the cluster was restored")
	}
	if err := s.mark(ctx); err != nil {
		return fmt.Errorf("sweep, which deleted nothing: %w", err)
	}
	s.noteLosses()
	for name, c := range s.candidates {
		s.judge(name, c)
	}
	s.answered = s.Answered
	crashpoint.Reach("volumes-sweep-marked")
	err := s.delete(ctx)
	// This comes last, when a store that was full has room.
	if unsaved := s.save(ctx); unsaved != nil {
		s.result.Unsaved = unsaved.Error()
	}
	return err
}

// mark reads the manifests that the sweep needs, and fills pinned.
func (s *sweep) mark(ctx context.Context) error {
	if !s.swept { // a known capture that the session's roots leave out was released while nobody listened
		for id, c := range s.captures {
			if !c.root && s.candidates[CaptureFolder+id] == nil {
				s.release(id)
			}
		}
		s.swept = true
	}
	if err := s.readManifests(ctx); err != nil {
		return err
	}
	s.pinned = map[string]bool{}
	for _, id := range s.Pins.Layers {
		s.pinned[LayerFolder+id] = true
	}
	for _, id := range s.Pins.Captures {
		s.pinned[CaptureFolder+id] = true
		// A host that is still opening a capture cannot name its layers.
		if _, known := s.captures[id]; !known && !s.isRoot(id) && s.candidates[CaptureFolder+id] != nil {
			switch m, err := s.store.Manifest(ctx, id); {
			case err == nil:
				s.learn(id, m)
			case !errors.Is(err, rpc.Damaged):
				return err
			}
		}
		if c := s.captures[id]; !c.root {
			for layer := range c.eachLayer() {
				s.pinned[layer.name()] = true
			}
		}
	}
	return nil
}

func (s *sweep) noteLosses() {
	losses := map[string]time.Time{}
	for host, at := range s.Lost {
		known, ok := s.losses[host]
		if !ok || at.After(known) {
			s.newLosses, known = append(s.newLosses, host), at
		}
		losses[host] = known
	}
	if !maps.Equal(losses, s.losses) {
		s.losses, s.headerChanged = losses, true
	}
}

// judge decides what becomes of one candidate.
func (s *sweep) judge(name string, c *candidate) {
	owner, _, _ := strings.Cut(name, ".")
	partial := owner != name
	captureID, isCapture := strings.CutPrefix(name, CaptureFolder)
	layer, isLayer := parseLayerID(strings.TrimPrefix(name, LayerFolder))
	if isCapture = isCapture && !partial; isCapture && s.isRoot(captureID) || isLayer && s.users[layer] > 0 {
		s.drop(name)
		return
	}
	if s.pinned[owner] && (c.Since != 0 || c.Cleared) {
		s.restart(name)
	}
	if !partial && !c.Cleared {
		s.awaitLostHosts(name, c)
	}
	if s.pinned[owner] {
		return
	}
	if c.Since == 0 {
		c.Since, s.changedCandidates[name] = s.Now.UnixMilli(), true
	}
	if c.unusedFrom == 0 {
		c.unusedFrom = s.Number
	}
	due := time.UnixMilli(c.Since).Add(s.Grace)
	inGrace := !partial && s.Grace > 0 && due.After(s.Now)
	switch {
	case c.Cleared:
	case slices.ContainsFunc(c.Awaits, func(host string) bool { _, lost := s.losses[host]; return lost }):
		return
	case isLayer && len(s.unreadable) > 0 && !s.newer[layer]:
		if s.result.Unreadable == "" {
			id := slices.Min(slices.Collect(maps.Keys(s.unreadable)))
			s.result.Unreadable = fmt.Sprintf("the layers of capture %s are unknown (%v)", id, s.unreadable[id])
		}
		return
	case c.unusedFrom <= s.Answered:
		c.Cleared, c.Awaits, s.changedCandidates[name] = true, nil, true
	case !inGrace:
		s.result.Unanswered++
		return
	}
	switch {
	case inGrace:
		s.result = s.result.Plus(hostrpc.SweepResult{Due: due})
	case isCapture:
		s.manifests = append(s.manifests, name)
	default:
		s.others = append(s.others, name)
	}
}

// awaitLostHosts marks a candidate with the lost hosts that may need it. Such a host may have anything that it had not
// answered for before its loss. It may also go on uploading, and so be the writer of anything that no host has claimed.
func (s *sweep) awaitLostHosts(name string, c *candidate) {
	hosts := s.newLosses
	if c.unclaimed {
		hosts, c.unclaimed = slices.Collect(maps.Keys(s.losses)), false
	} else if c.unusedFrom != 0 && c.unusedFrom <= s.answered && len(s.unreadable) == 0 {
		return // it only waits for earlier losses, and would be kept for ever in a fleet that always has a lost host
	}
	for _, host := range hosts {
		c.await(host)
		s.changedCandidates[name] = true
	}
}

// delete works from the root down, so that a crash leaves no manifest without its layers, and no index without its packs.
func (s *sweep) delete(ctx context.Context) error {
	for names := range slices.Chunk(s.manifests, deleteChunk) {
		objects := make([]Object, len(names))
		for i, name := range names {
			objects[i] = Object{name, int64(s.captures[name[len(CaptureFolder):]].bytes)}
			if listed := s.candidates[name].Listed; len(listed) > 0 {
				objects[i] = listed[0]
			}
		}
		if err := s.deleteObjects(ctx, objects); err != nil {
			return err
		}
		for _, name := range names {
			id := name[len(CaptureFolder):]
			if _, known := s.captures[id]; known {
				delete(s.captures, id)
				s.changedCaptures[id] = true
			}
			s.drop(name)
		}
	}
	if len(s.manifests) > 0 {
		crashpoint.Reach("volumes-sweep-manifests")
	}
	for names := range slices.Chunk(s.others, deleteChunk) {
		if err := s.deleteLayers(ctx, names); err != nil {
			return err
		}
	}
	return nil
}

// deleteLayers deletes layers and unfinished writes.
func (s *sweep) deleteLayers(ctx context.Context, names []string) error {
	if err := inParallel(ctx, names, s.findObjects); err != nil {
		return fmt.Errorf("sweep: %w", err)
	}
	var indexes, rest []Object
	for _, name := range names {
		for _, o := range s.candidates[name].Listed {
			if strings.HasSuffix(o.Key, IndexSuffix) {
				indexes = append(indexes, o)
			} else {
				rest = append(rest, o)
			}
		}
		s.changedCandidates[name] = true // in case this fails once the index, which names the packs, is gone
	}
	if err := s.deleteObjects(ctx, indexes); err != nil {
		return err
	}
	crashpoint.Reach("volumes-sweep-indexes")
	if err := s.deleteObjects(ctx, rest); err != nil {
		return err
	}
	crashpoint.Reach("volumes-sweep-packs")
	for _, name := range names {
		layer, _ := parseLayerID(strings.TrimPrefix(name, LayerFolder))
		delete(s.newer, layer)
		s.drop(name)
	}
	return nil
}

// findObjects adds to a layer's Listed all other objects that it may have. Those that may not exist get no size.
func (s *sweep) findObjects(ctx context.Context, name string) error {
	layer, ok := parseLayerID(strings.TrimPrefix(name, LayerFolder))
	if !ok {
		return nil
	}
	found, err := s.store.LayerObjects(ctx, layer)
	if err != nil && !errors.Is(err, rpc.Damaged) {
		return err
	}
	c := s.candidates[name]
	all := slices.Concat(c.Listed, found, []Object{{Key: name + IndexSuffix}, {Key: name + TouchedSuffix}})
	for pack := range c.Packs {
		all = append(all, Object{Key: layer.PackKey(pack)})
	}
	slices.SortStableFunc(all, func(a, b Object) int { return strings.Compare(a.Key, b.Key) })
	c.Listed = slices.CompactFunc(all, func(a, b Object) bool { return a.Key == b.Key })
	return nil
}

func (s *sweep) deleteObjects(ctx context.Context, objects []Object) error {
	if err := s.store.Delete(ctx, objects); err != nil {
		return fmt.Errorf("sweep: %w", err)
	}
	for _, o := range objects {
		if o.Bytes > 0 {
			s.result.Objects++
			s.result.Bytes += o.Bytes
		}
	}
	return nil
}
