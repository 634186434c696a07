package state

import "github.com/warren-vm/warren/internal/contract/rpc"

// PutPool adds a pool or, with Replace, changes one.
type PutPool struct {
	Pool    Pool `json:"pool"`
	Replace bool `json:"replace,omitempty"`
	// Epoch is for the FormerPool, if the pool changes its template.
	Epoch uint64 `json:"epoch,omitempty"`
}

func (c PutPool) apply(tx *tx) error {
	p := c.Pool
	if c.Replace {
		old, err := tx.view().Pools().Find(p.Team, p.ID)
		if err != nil {
			return err
		}
		if p.CreatedAt = old.CreatedAt; old.TemplateID != p.TemplateID {
			tx.dropWarm(old)
			tx.leaveRules(old, c.Epoch)
		}
	}
	if other, err := tx.view().Pools().Find(p.Team, p.Name); err == nil && other.ID != p.ID {
		return rpc.Errorf(rpc.Conflict, "a pool named %q exists already", p.Name)
	}
	t, err := tx.view().Templates().Find(p.Team, p.TemplateID)
	if err != nil {
		return err
	}
	if other, ok := tx.view().Pools().OfTemplate(p.Team, t.ID); ok && other.ID != p.ID {
		return rpc.Errorf(rpc.Conflict, "template %q has the pool %q already", t.Name, other.Name)
	}
	if p.PolicyID != "" {
		if _, err := tx.view().Pools().Policy(p.Team, p.PolicyID); err != nil {
			return err
		}
	}
	tx.forgetFormerPool(p.Team, t.ID)
	old, _ := tx.view().Pools().Find(p.Team, p.ID)
	if pools.put(tx.txn, p); p.Warm <= old.Warm && p.TemplateID == old.TemplateID {
		return nil
	}
	return tx.view().Teams().checkWarm(p.Team)
}

// DeletePool deletes a pool and its warm sandboxes.
type DeletePool struct {
	Team string `json:"team"`
	ID   string `json:"id"`
	// Epoch is for the FormerPool.
	Epoch uint64 `json:"epoch,omitempty"`
}

func (c DeletePool) apply(tx *tx) error {
	p, err := tx.view().Pools().Find(c.Team, c.ID)
	if err != nil {
		return err
	}
	tx.dropWarm(p)
	tx.leaveRules(p, c.Epoch)
	pools.delete(tx.txn, p)
	return nil
}

// PutPolicy adds a snapshot policy or, with Replace, changes one.
type PutPolicy struct {
	Policy  Policy `json:"policy"`
	Replace bool   `json:"replace,omitempty"`
}

func (c PutPolicy) apply(tx *tx) error {
	p := c.Policy
	if c.Replace {
		old, err := tx.view().Pools().Policy(p.Team, p.ID)
		if err != nil {
			return err
		}
		p.CreatedAt = old.CreatedAt
	}
	if other, err := tx.view().Pools().Policy(p.Team, p.Name); err == nil && other.ID != p.ID {
		return rpc.Errorf(rpc.Conflict, "a snapshot policy named %q exists already", p.Name)
	}
	policies.put(tx.txn, p)
	return nil
}

// DeletePolicy deletes a snapshot policy that no pool uses.
type DeletePolicy struct {
	Team string `json:"team"`
	ID   string `json:"id"`
}

func (c DeletePolicy) apply(tx *tx) error {
	p, err := tx.view().Pools().Policy(c.Team, c.ID)
	if err != nil {
		return err
	}
	if pool, ok := pools.first(tx.txn, byPolicy, p.ID); ok {
		return rpc.Errorf(rpc.Conflict, "snapshot policy %q is used by pool %q", p.Name, pool.Name)
	}
	policies.delete(tx.txn, p)
	return nil
}
