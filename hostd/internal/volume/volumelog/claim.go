package volumelog

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Nobody is the host of the claim that a home leaves when it gives a volume up.
const Nobody = "nobody"

// ErrFenced says that another host has claimed the volume, or that the volume was deleted.
var ErrFenced = rpc.Errorf(rpc.Unavailable, "another host has taken over the volume")

// Claim makes a host the volume's home. It is an empty object, with these fields in its name.
type Claim struct {
	// Epoch is that of the leader's call which chose the host. A higher one wins.
	Epoch uint64
	// Generation is higher than that of every earlier home.
	Generation uint64
	Host       string
}

func (l Log) claimPrefix() string { return ClaimFolder + l.Volume + "." }

func (l Log) claimKey(c Claim) string {
	return fmt.Sprintf("%s%016x.%06x.%s", l.claimPrefix(), c.Epoch, c.Generation, c.Host)
}

// Claims returns the claims that are in the store. The first is the one in force.
func (l Log) Claims(ctx context.Context) (claims []Claim, _ error) {
	objects, err := l.list(ctx, l.claimPrefix())
	for _, o := range objects {
		var c Claim
		if _, err := fmt.Sscanf(strings.TrimPrefix(o.Key, l.claimPrefix()), "%x.%x.%s", &c.Epoch, &c.Generation, &c.Host); err == nil && !o.Partial() {
			claims = append(claims, c)
		}
	}
	slices.SortFunc(claims, func(a, b Claim) int {
		return cmp.Or(cmp.Compare(b.Epoch, a.Epoch), cmp.Compare(b.Generation, a.Generation))
	})
	return claims, err
}

// Take makes a claim, and deletes the others. It reports whether one of those was a host's, which
// may still be serving. It returns ErrFenced if there is a claim of a later epoch, or one that was
// made at the same time. It returns rpc.Conflict if there are claims and the cluster may not delete.
func (l Log) Take(ctx context.Context, epoch uint64, host string) (mine Claim, displaced bool, _ error) {
	claims, err := l.Claims(ctx)
	if err == nil && len(claims) > 0 {
		err = l.Objects.CheckMayDelete(ctx) // or a trial restore would take volumes from the live cluster
	}
	if err != nil {
		return mine, false, err
	}
	mine = Claim{Epoch: epoch, Generation: 1, Host: host}
	for _, c := range claims {
		if c.Epoch > epoch {
			return mine, false, ErrFenced
		}
		mine.Generation = max(mine.Generation, c.Generation+1)
	}
	// Do not retry: a first request that arrived late could bring back a claim that was deleted.
	if err := l.Objects.Put(ctx, l.claimKey(mine), nil); err != nil {
		return mine, false, err
	}
	if claims, err = l.Claims(ctx); err != nil {
		return mine, false, err
	}
	var others []store.Object
	for _, c := range claims {
		if c == mine {
			continue
		} else if c.Epoch > epoch || c.Generation >= mine.Generation {
			return mine, false, ErrFenced
		}
		others, displaced = append(others, store.Object{Key: l.claimKey(c)}), displaced || c.Host != Nobody
	}
	if len(others) > 0 {
		err = l.Objects.Delete(ctx, others)
	}
	return mine, displaced, err
}

// Check returns ErrFenced if the claim is gone. Otherwise every successor will find the segments
// that were written before the call.
func (l Log) Check(ctx context.Context, c Claim) error {
	found, err := l.exists(ctx, l.claimKey(c))
	if err == nil && !found {
		return ErrFenced
	}
	return err
}
