package daemon

import (
	"context"
	"fmt"
	"hash/crc32"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/vm/cgroup"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
)

// openEgress finds the egress proxy that an earlier hostd left.
func (d *daemon) openEgress(ctx context.Context) (err error) {
	d.egress, err = egress.Open(ctx, egress.Config{
		Dir: d.cfg.DataDir, Logger: d.cfg.Logger,
		Enter: func(attr *syscall.SysProcAttr) (func(), error) {
			group, err := d.egressGroup()
			if err != nil {
				return nil, err
			}
			return group.Enter(attr)
		},
	})
	return err
}

// egressGroup lies beside the VMMs' groups, so that stopping hostd's unit leaves the proxy alone, and its memory counts
// as the sandboxes'.
func (d *daemon) egressGroup() (*cgroup.Group, error) {
	return d.maker.Cgroups.Group(fmt.Sprintf("egress-%08x", crc32.ChecksumIEEE([]byte(d.cfg.DataDir))))
}

// closeEgress ends the egress proxy, unless sandboxes that run on need it.
func (d *daemon) closeEgress() error {
	if ended, err := d.egress.Close(); err != nil || !ended {
		return err
	}
	group, err := d.egressGroup()
	if err != nil {
		return err
	}
	return group.Remove()
}
