package microvm

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// ErrPortClosed says that nothing in the guest listens on a port.
var ErrPortClosed = errors.New("the port is not open")

// dial connects to a guest's port, and asks the agent for those that are open on loopback alone.
func (v *VM) dial(ctx context.Context, port int) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	defer context.AfterFunc(v.life, cancel)()
	conn, err := v.slot.Net.Dial(ctx, port)
	if !errors.Is(err, syscall.ECONNREFUSED) || port == agentapi.Port {
		return conn, err
	}
	if conn, err = v.slot.Net.Dial(ctx, agentapi.Port); err != nil {
		return nil, err
	}
	return handshake(ctx, conn, func() error { return upgrade(conn, port) })
}

// handshake returns conn once exchange has succeeded on it. It closes conn if that fails, or if ctx ends first.
func handshake(ctx context.Context, conn net.Conn, exchange func() error) (net.Conn, error) {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := exchange()
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// sendUpgrade asks the agent to join conn to another connection.
func sendUpgrade(conn net.Conn, path string, query url.Values) error {
	req := &http.Request{
		Method: http.MethodGet, Host: "guest", URL: &url.URL{Path: path, RawQuery: query.Encode()},
		Header: http.Header{agentapi.ControlHeader: {"1"}, "Connection": {"Upgrade"}, "Upgrade": {"tcp"}},
	}
	return req.Write(conn)
}

func upgrade(conn net.Conn, port int) error {
	if err := sendUpgrade(conn, agentapi.DialPath, url.Values{"port": {strconv.Itoa(port)}}); err != nil {
		return err
	}
	// One byte at a time, since what follows the header belongs to the caller.
	var header []byte
	for b := [1]byte{}; !bytes.HasSuffix(header, []byte("\r\n\r\n")); header = append(header, b[0]) {
		if len(header) > 1024 {
			return errors.New("the agent's reply is too long")
		}
		if _, err := io.ReadFull(conn, b[:]); err != nil {
			return err
		}
	}
	if !bytes.HasPrefix(header, []byte("HTTP/1.1 101")) {
		return ErrPortClosed
	}
	return nil
}
