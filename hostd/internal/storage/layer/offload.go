package layer

import "context"

// Offload is Upload for a layer whose room on the host is wanted, and so does not put it in the cache.
func (l *Layer) Offload(ctx context.Context) error {
	defer l.set.Bypass()()
	return l.Upload(ctx)
}
