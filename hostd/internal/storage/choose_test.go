package storage

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/block"
	hostslot "github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestHostdChoosesAmongTheFrontEnds(t *testing.T) {
	t.Parallel()
	missing := noUblk()
	h := startHost(t)
	var log strings.Builder
	choose := func(flag storageapi.Block) (storageapi.Block, error) {
		log.Reset()
		return block.Choose(t.Context(), hostslot.ServedFiles{Dir: h.dir, Client: h.client}, flag, slog.New(slog.NewTextHandler(&log, nil)))
	}
	forced, err := choose(storageapi.Ublk)
	auto := ensure.Value(choose(storageapi.Auto))
	t.Log(log.String())
	switch {
	case missing != nil:
		if err == nil || !strings.Contains(err.Error(), missing.Error()) || auto != storageapi.FUSE {
			t.Errorf("without ublk, forcing it gave %v and auto gave %q", err, auto)
		}
	case forced != storageapi.Ublk || !strings.Contains(log.String(), "of FUSE's time") || strings.Contains(log.String(), "block=ublk") != (auto == storageapi.Auto):
		t.Errorf("with ublk, forcing it gave %q, %v, and auto gave %q", forced, err, auto)
	}
	if left := h.status().Slots; len(left) > 0 {
		t.Errorf("the measurement left the slots %v", left)
	}
}
