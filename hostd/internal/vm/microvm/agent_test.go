package microvm

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// answering returns a VM whose agent sends the same bytes in reply to every greeting, and to every request.
func answering(t *testing.T, toGreeting, reply string) *VM {
	return &VM{life: t.Context(), transport: NewTransport(func(context.Context, int) (net.Conn, error) {
		host, guest := net.Pipe()
		go func() {
			defer guest.Close()
			r := bufio.NewReader(guest)
			if first, err := r.Peek(1); err == nil && first[0] == agentapi.GreetingMark {
				_, _ = io.WriteString(guest, toGreeting)
			} else if req, err := http.ReadRequest(r); err == nil {
				_, _ = io.Copy(io.Discard, req.Body)
				_, _ = io.WriteString(guest, reply)
			}
		}()
		return host, nil
	})}
}

func TestTheClockIsSetThoughTheIdleConnectionHasBroken(t *testing.T) {
	const ok, refusal = "\x01\x00\x00\x00\x01", "\x03\x00\x00\x00\x01no"
	v := answering(t, ok, "") // its agent closes each connection after one greeting
	for range 2 {
		if err := v.setClock(t.Context()); err != nil {
			t.Error(err)
		}
	}
	if answering(t, refusal, "").setClock(t.Context()) == nil {
		t.Error("the clock was set though the agent refused")
	}
}

// FuzzControlReply checks that no reply makes hostd panic, keep more than its bounds, believe in a
// later contract than its own, or take the guest's error code for the host's.
func FuzzControlReply(f *testing.F) {
	const ok = "HTTP/1.1 200 OK\r\n\r\n"
	f.Add("\x01\x00\x00\x00\x63")
	f.Add(ok + `{"cpu_count":-1,"memory_total_bytes":1}`)
	f.Add(ok + "[" + strings.Repeat("{},", agentapi.MaxEvents) + "null]")
	f.Add(ok + strings.Repeat("[", 20000))
	f.Add("HTTP/1.1 404 Not Found\r\n\r\n" + `{"code":"not_found","message":"m"}`)
	f.Add("HTTP/1.1 307 Moved\r\nLocation: /again\r\n\r\n")
	f.Add("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffffff\r\n{")
	f.Fuzz(func(t *testing.T, reply string) {
		v := answering(t, reply, reply)
		var coded *rpc.Error
		if err := v.identify(t.Context(), Guest{}); errors.As(err, &coded) || v.Meta.Agent > agentapi.Version {
			t.Errorf("the identity gives version %d and %#v", v.Meta.Agent, err)
		}
		if _, err := v.Metrics(t.Context()); err != nil && !errors.Is(err, rpc.Unavailable) {
			t.Errorf("the metrics give %#v", err)
		}
		if events, err := v.Journal(t.Context()); len(events) > agentapi.MaxEvents || err != nil && !errors.Is(err, rpc.Unavailable) {
			t.Errorf("the journal gives %d events and %#v", len(events), err)
		}
	})
}

// recorded is a connection whose peer has said all that it will.
type recorded struct {
	net.Conn
	reply *bytes.Reader
}

func (r recorded) Read(p []byte) (int, error)  { return r.reply.Read(p) }
func (r recorded) Write(p []byte) (int, error) { return len(p), nil }

// FuzzUpgradeReply checks that only a 101 opens a port, and that all that follows its header is left
// for the caller.
func FuzzUpgradeReply(f *testing.F) {
	f.Add([]byte("HTTP/1.1 101 Switching Protocols\r\n\r\nearly\r\n\r\ndata"))
	f.Add([]byte("HTTP/1.1 502 Bad Gateway\r\n\r\n"))
	f.Add(bytes.Repeat([]byte("HTTP/1.1 101\r\n"), 1000))
	f.Fuzz(func(t *testing.T, reply []byte) {
		conn := recorded{reply: bytes.NewReader(reply)}
		err := upgrade(conn, 80)
		_, rest, whole := bytes.Cut(reply, []byte("\r\n\r\n"))
		if read := len(reply) - conn.reply.Len(); read > 2048 {
			t.Errorf("%d bytes were read", read)
		}
		if err == nil && (!whole || !bytes.HasPrefix(reply, []byte("HTTP/1.1 101")) || conn.reply.Len() != len(rest)) {
			t.Errorf("the port is open, with %d bytes left", conn.reply.Len())
		}
	})
}
