//go:build !linux

package engine

import (
	"net"
	"time"
)

// awaitRead gives the peer of a Unix socket time to read what was written. Only Linux tells the
// writer whether it has.
func awaitRead(net.Conn) { time.Sleep(5 * time.Millisecond) }
