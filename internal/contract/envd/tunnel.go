package envd

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
)

// PathTunnel is Warren's addition. It takes a GET with "?port=N" and "Upgrade: tcp", answers 101,
// and then joins the connection to that TCP port of the guest.
const PathTunnel = "/tunnel"

// Tunnel is a connection to a port in a guest.
type Tunnel interface {
	io.ReadWriteCloser
	// CloseWrite lets the guest's side read the end of the stream.
	CloseWrite() error
}

// Dial connects to a TCP port of the guest, even one that is open on loopback alone. A closed port is
// Unavailable. The client's transport must speak HTTP/1.1.
func (c Client) Dial(ctx context.Context, port uint16) (Tunnel, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("%s%s?port=%d", c.Base, PathTunnel, port), nil)
	if err != nil {
		return nil, fmt.Errorf("call the guest agent: %w", err)
	}
	maps.Copy(req.Header, c.Header)
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", "tcp")
	// The transport alone follows no redirect.
	res, err := cmp.Or(cmp.Or(c.HTTP, http.DefaultClient).Transport, http.DefaultTransport).RoundTrip(req)
	if err != nil {
		return nil, broken(ctx, err)
	}
	if tunnel, ok := res.Body.(Tunnel); ok && res.StatusCode == http.StatusSwitchingProtocols {
		return tunnel, nil
	}
	defer res.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(res.Body, maxErrorBytes)) // the status is enough to go on
	return nil, decodeError(res.StatusCode, text)
}
