package ledger

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// audit makes a candidate of each object in the store that no root needs. It keeps only those in memory.
func (l *ledger) audit(ctx context.Context, now time.Time) error {
	if err := l.retryUnreadable(ctx); err != nil {
		return err
	}
	if err := l.readManifests(ctx); err != nil {
		return err
	}
	for _, folder := range [...]string{CaptureFolder, LayerFolder, Folder, ""} {
		if err := l.store.Walk(ctx, folder, func(page []Object) {
			for _, o := range page {
				l.noteListed(folder, o)
			}
		}); err != nil {
			return err
		}
	}
	l.auditedAt, l.headerChanged = now, true
	return nil
}

// retryUnreadable learns the manifests that someone has put back.
func (l *ledger) retryUnreadable(ctx context.Context) error {
	var mu sync.Mutex
	return inParallel(ctx, slices.Collect(maps.Keys(l.unreadable)), func(ctx context.Context, id string) error {
		m, err := l.store.Manifest(ctx, id)
		if errors.Is(err, rpc.Damaged) {
			return nil
		} else if err == nil {
			mu.Lock()
			defer mu.Unlock()
			l.learn(id, m)
		}
		return err
	})
}

// noteListed leaves alone the objects with names that Warren does not make.
func (l *ledger) noteListed(folder string, o Object) {
	text, _, dotted := strings.Cut(o.Key[len(folder):], ".")
	switch folder {
	case CaptureFolder:
		if hostrpc.CheckID("capture", text) != nil || dotted != o.Partial() || !o.Partial() && l.isRoot(text) {
			return
		}
	case LayerFolder:
		if id, ok := parseLayerID(text); !ok || !o.Partial() && l.users[id] > 0 {
			return
		}
	default:
		if !o.Partial() {
			return
		}
	}
	name := o.Key[:len(folder)+len(text)]
	if o.Partial() {
		name = o.Key
	}
	c := l.candidates[name]
	if c == nil {
		c = l.restart(name)
		c.unclaimed = true
	}
	if !slices.ContainsFunc(c.Listed, func(known Object) bool { return known.Key == o.Key }) {
		c.Listed, l.changedCandidates[name] = append(c.Listed, o), true
	}
}

func (l *ledger) isRoot(id string) bool { return l.captures[id].root || l.unreadable[id] != nil }
