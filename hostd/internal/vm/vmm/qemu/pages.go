package qemu

import (
	"context"

	"github.com/zeebo/xxh3"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
)

// groupPages is how many digests are allocated together.
const groupPages = 256

// digests remembers what each private page held when it was last saved, by its group.
type digests map[int]*[groupPages]xxh3.Uint128

// copyChanged copies the private pages that differ from when they were last saved, or with all, every one.
func (d *digests) copyChanged(ctx context.Context, memory guestmem.Memory, out guestmem.Sink, all bool) error {
	private, err := memory.Private()
	if err != nil {
		return err
	}
	if all {
		return memory.Copy(ctx, private, out, nil)
	}
	if *d == nil {
		*d = digests{}
	}
	// The copy runs on several cores, so the map must be complete before it.
	for _, run := range private {
		for group := run.First / groupPages; group*groupPages < run.End(); group++ {
			if (*d)[group] == nil {
				(*d)[group] = new([groupPages]xxh3.Uint128)
			}
		}
	}
	return memory.Copy(ctx, private, out, func(page int, content []byte) (unchanged bool) {
		saved, now := &(*d)[page/groupPages][page%groupPages], xxh3.Hash128(content)
		unchanged, *saved = *saved == now, now
		return unchanged
	})
}
