package daemon

import (
	"context"
	"fmt"
	"net"
)

// route returns the local and remote addresses of a connection to the server. It sends nothing.
func route(ctx context.Context, server string) (local, remote net.IP, err error) {
	conn, err := (&net.Dialer{Timeout: callTimeout}).DialContext(ctx, "udp", server)
	if err != nil {
		return nil, nil, err
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).IP, conn.RemoteAddr().(*net.UDPAddr).IP, nil
}

// checkReachable refuses to serve on loopback alone when a node is another machine. Such a host
// would join and report, and no call would reach it.
func checkReachable(ctx context.Context, cfg Config, listening *net.TCPAddr) error {
	if cfg.Advertise != "" || !listening.IP.IsLoopback() {
		return nil
	}
	for _, server := range cfg.servers() {
		// A name may not resolve yet, and joining waits for that.
		if local, remote, err := route(ctx, server); err == nil && !remote.IsLoopback() && !remote.Equal(local) {
			return fmt.Errorf("the node at %s cannot reach this host at %s: set --listen (WARREN_LISTEN) to an address such as %s",
				server, listening, &net.TCPAddr{IP: local, Port: listening.Port})
		}
	}
	return nil
}

// advertised returns the address at which the control plane can reach this host.
func advertised(ctx context.Context, cfg Config, listening *net.TCPAddr) (string, error) {
	if cfg.Advertise != "" {
		if _, _, err := net.SplitHostPort(cfg.Advertise); err != nil {
			return "", fmt.Errorf("--advertise: %w", err)
		}
		return cfg.Advertise, nil
	}
	if !listening.IP.IsUnspecified() {
		return listening.String(), nil
	}
	local, _, err := route(ctx, cfg.servers()[0])
	if err != nil {
		return "", fmt.Errorf("find this host's address, which --advertise can give: %w", err)
	}
	return (&net.TCPAddr{IP: local, Port: listening.Port}).String(), nil
}
