package layered

import "github.com/warren-vm/warren/hostd/internal/storage/layer"

// With returns a reference to the stack with one more layer on top. If share is set, that stack's layers
// are never compacted.
func (s *Stack) With(top *layer.Layer, share bool) *Stack { return s.next([]*layer.Layer{top}, share) }
