package microvm

import (
	"bytes"
	"context"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// SetEgress replaces the guest's egress rules. If they set headers, call Trust too.
func (v *VM) SetEgress(e hostrpc.Egress) error { return v.slot.Net.SetEgress(e) }

// RecallEgress tells an adopted VM its sandbox, and the rules that it was given last or nil if they needed no proxy.
func (v *VM) RecallEgress(sandbox string, e *hostrpc.Egress) error {
	v.slot.Net.SetSandbox(sandbox)
	return v.slot.Net.Recall(e)
}

// EgressLog returns the egress log of this run, oldest line first. It asks the guest nothing, and works until Destroy.
func (v *VM) EgressLog(ctx context.Context) ([]hostrpc.EgressLine, error) {
	return v.slot.Net.EgressLog(ctx)
}

func authorityOf(e hostrpc.Egress) []byte {
	if e.Forwarding == nil {
		return nil
	}
	return e.Forwarding.Authority
}

// Trust makes a running guest trust the authority that the rules need, if any. env is as for Configure,
// which must follow if Trust reports a change.
func (v *VM) Trust(ctx context.Context, e hostrpc.Egress, env map[string]string) (changed bool, err error) {
	authority := authorityOf(e)
	if len(authority) == 0 || bytes.Equal(authority, v.authority) {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	before := v.authority
	v.authority = authority
	if err = v.during(ctx, func(ctx context.Context) error { return v.installAuthority(ctx, env) }); err != nil {
		v.authority = before
	}
	return err == nil, err
}
