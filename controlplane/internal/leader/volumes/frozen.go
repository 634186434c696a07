package volumes

import (
	"errors"
	"sync"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// frozenHosts is the set of hosts whose storage servers one sweep has found frozen.
type frozenHosts struct{ sync.Map }

// callInSweep is term.Call for a sweep, which waits for a frozen host only briefly and only once.
func callInSweep[Req any](t *term.Term, frozen *frozenHosts, host string, m rpc.Method[Req, hostrpc.SweepResult], req Req) (hostrpc.SweepResult, error) {
	if _, found := frozen.Load(host); found {
		return hostrpc.SweepResult{}, collection.ErrFrozen
	}
	result, err := term.CallUnlessFrozen(t, host, m, req)
	if errors.Is(err, collection.ErrFrozen) {
		frozen.Store(host, true)
	}
	return result, err
}
