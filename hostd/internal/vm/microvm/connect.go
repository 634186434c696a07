package microvm

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// Connect has the guest's agent resolve an address and open a TCP connection to it, so that the guest's egress rules
// apply. The protocol must be one in which the client speaks first.
func (v *VM) Connect(ctx context.Context, address string) (net.Conn, error) {
	conn, err := v.dial(ctx, agentapi.Port)
	if err != nil {
		return nil, err
	}
	return handshake(ctx, conn, func() error { return askToConnect(conn, address) })
}

func askToConnect(conn net.Conn, address string) error {
	const maxReplyBytes = 4096
	if err := sendUpgrade(conn, agentapi.ConnectPath, url.Values{"address": {address}}); err != nil {
		return err
	}
	res, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxReplyBytes)), nil)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if res.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	cause, _ := io.ReadAll(res.Body) // a part of it will do
	return errors.New(strings.TrimSpace(string(cause)))
}
