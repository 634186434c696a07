package qemu

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
)

var errMonitorClosed = errors.New("QEMU closed its monitor")

// monitor speaks QMP, one command at a time.
type monitor struct {
	conn    *net.UnixConn
	process *vmm.Process
	lastID  uint64

	replies chan message
	greeted chan struct{}
	resumed chan struct{} // closed when the vCPUs first start
	ended   chan struct{}
}

type message struct {
	Greeting json.RawMessage `json:"QMP"`
	ID       uint64          `json:"id"`
	Error    *struct {
		Desc string `json:"desc"`
	} `json:"error"`
	Event string `json:"event"`
	Data  struct {
		Reason string `json:"reason"`
	} `json:"data"`
}

func newMonitor(conn *net.UnixConn, p *vmm.Process) *monitor {
	m := &monitor{
		conn: conn, process: p, replies: make(chan message, 16),
		greeted: make(chan struct{}), resumed: make(chan struct{}), ended: make(chan struct{}),
	}
	go m.read()
	return m
}

func (m *monitor) read() {
	defer close(m.ended)
	greet := sync.OnceFunc(func() { close(m.greeted) })
	resume := sync.OnceFunc(func() { close(m.resumed) })
	for lines := bufio.NewScanner(m.conn); lines.Scan(); {
		var msg message
		if json.Unmarshal(lines.Bytes(), &msg) != nil {
			continue
		}
		switch {
		case msg.Greeting != nil:
			greet()
		case msg.Event == "RESUME":
			resume()
		case msg.Event == "BLOCK_IO_ERROR":
			m.process.Fail("a drive failed: " + msg.Data.Reason)
		case msg.Event == "":
			select {
			case m.replies <- msg:
			default: // nobody has been waiting for these
			}
		}
	}
}

func (m *monitor) handshake(ctx context.Context) error {
	if err := m.wait(ctx, m.greeted); err != nil {
		return fmt.Errorf("wait for QEMU to start: %w", err)
	}
	return m.run(ctx, "qmp_capabilities", nil, nil)
}

func (m *monitor) waitResumed(ctx context.Context) error {
	if err := m.wait(ctx, m.resumed); err != nil {
		return fmt.Errorf("load device state: %w", err)
	}
	return nil
}

func (m *monitor) wait(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-m.ended:
		return m.process.Explain(ctx, errMonitorClosed)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// run executes a command, passing file's descriptor with it if file is not nil.
func (m *monitor) run(ctx context.Context, command string, args map[string]any, file *os.File) error {
	m.lastID++
	request, err := json.Marshal(struct {
		ID        uint64         `json:"id"`
		Execute   string         `json:"execute"`
		Arguments map[string]any `json:"arguments,omitempty"`
	}{m.lastID, command, args})
	if err != nil {
		return err
	}
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	if _, _, err := m.conn.WriteMsgUnix(request, rights, nil); err != nil {
		return m.process.Explain(ctx, fmt.Errorf("QEMU's %s: %w", command, err))
	}
	for {
		select {
		case reply := <-m.replies:
			if reply.ID != m.lastID {
				continue // to a command whose caller gave up
			}
			if reply.Error != nil {
				return fmt.Errorf("QEMU's %s: %s", command, reply.Error.Desc)
			}
			return nil
		case <-m.ended:
			return m.process.Explain(ctx, fmt.Errorf("QEMU's %s: %w", command, errMonitorClosed))
		case <-ctx.Done():
			return fmt.Errorf("QEMU's %s: %w", command, context.Cause(ctx))
		}
	}
}

func (m *monitor) close() {
	m.conn.Close()
	<-m.ended
}
