package controlplane

import (
	"context"
	"net"
)

// SetDial makes the node reach other nodes through dial.
func (cfg *Config) SetDial(dial func(ctx context.Context, network, address string) (net.Conn, error)) {
	cfg.dial = dial
}
