// Package hostd runs a host's sandboxes on behalf of Warren's control plane. It needs Linux and
// root, and a storage server (`warren-hostd volumes`) on the same data directory.
package hostd

import "github.com/warren-vm/warren/hostd/internal/command"

// Main is the warren-hostd program. It returns the exit status.
func Main() int { return command.Main() }
