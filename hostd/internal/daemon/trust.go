package daemon

import (
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/pki"
)

// secretsLinger is how long after its last call for secrets a host still counts as having some.
const secretsLinger = time.Minute

// nodeTrust decides whether the host obeys only the nodes that the cluster has endorsed. It does while there are
// secrets to protect. Otherwise it also obeys a node that was restored from a backup alone, which is no different
// from anyone else who has that backup.
type nodeTrust struct {
	identity *pki.Identity
	dir      string

	mu sync.Mutex
	// offered is nil until a node has told it.
	offered *pki.Trust
	// wantedAt is the time of the last call for secrets, or of hostd's start, since the proxy outlives hostd.
	wantedAt time.Time
	wanted   bool
}

func newNodeTrust(identity *pki.Identity, dir string) *nodeTrust {
	return &nodeTrust{identity: identity, dir: dir, wantedAt: time.Now()}
}

// update follows the latest list of nodes.
func (t *nodeTrust) update(list hostrpc.NodeList) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.offered = list.Trust
	switch lingers := time.Since(t.wantedAt) < secretsLinger; {
	case list.HasSecrets, lingers && t.wanted:
		return t.identity.Require(t.offered, t.dir)
	case lingers:
		return nil
	}
	return t.identity.Require(nil, t.dir)
}

// beforeSecrets is called before each call for secrets. The last list may be older than the cluster's first secret,
// and it does not count the passwords of proxies.
func (t *nodeTrust) beforeSecrets() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.wanted, t.wantedAt = true, time.Now(); t.offered == nil {
		return nil
	}
	return t.identity.Require(t.offered, t.dir)
}
