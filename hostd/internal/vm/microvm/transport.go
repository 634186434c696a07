package microvm

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// Transport holds the connections to one guest.
type Transport struct {
	*http.Transport
	dial func(ctx context.Context, port int) (net.Conn, error)
	// greeted is the connection that carried the last greeting, until a request needs one.
	greeted atomic.Pointer[net.Conn]
}

// NewTransport returns a transport that reaches a guest's ports through dial.
func NewTransport(dial func(ctx context.Context, port int) (net.Conn, error)) *Transport {
	t := &Transport{dial: dial}
	t.Transport = &http.Transport{
		DialContext:            t.dialAddress,
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true}, //nolint:gosec // only the guest is on this link
		TLSHandshakeTimeout:    time.Minute,
		DisableCompression:     true,
		MaxIdleConnsPerHost:    16,
		IdleConnTimeout:        5 * time.Minute,
		MaxResponseHeaderBytes: 256 << 10,
	}
	return t
}

func (t *Transport) dialAddress(ctx context.Context, _, address string) (net.Conn, error) {
	_, text, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := strconv.Atoi(text)
	if err != nil {
		return nil, err
	}
	return t.dialPort(ctx, port)
}

func (t *Transport) dialPort(ctx context.Context, port int) (net.Conn, error) {
	if port == agentapi.Port {
		if conn := t.greeted.Swap(nil); conn != nil {
			return *conn, nil
		}
	}
	return t.dial(ctx, port)
}

// Greet gives the guest an identity, with fresh entropy and the time, and returns the version of its
// agent.
func (t *Transport) Greet(ctx context.Context, id agentapi.Identity) (version int, err error) {
	id.Entropy = make([]byte, 64)
	rand.Read(id.Entropy)
	return t.greet(ctx, id)
}

// greet sends a greeting with the present time. It reuses the last greeting's connection if no request has taken it.
func (t *Transport) greet(ctx context.Context, id agentapi.Identity) (version int, err error) {
	conn, err := t.dialPort(ctx, agentapi.Port)
	if err != nil {
		return 0, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err = tellTime(func(now time.Time) (err error) {
		id.Now = now
		version, err = agentapi.Greet(conn, id)
		return err
	})
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		conn.Close()
		return 0, err
	}
	if other := t.greeted.Swap(&conn); other != nil {
		(*other).Close()
	}
	return version, nil
}

// CloseIdleConnections closes those that no request is using.
func (t *Transport) CloseIdleConnections() {
	if conn := t.greeted.Swap(nil); conn != nil {
		(*conn).Close()
	}
	t.Transport.CloseIdleConnections()
}
