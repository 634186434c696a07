package egress

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/unixsocket"
)

// callTimeout bounds a call to the process, and its start or end.
const callTimeout = 30 * time.Second

// Config says where a host's process runs.
type Config struct {
	// Dir is the host's data directory.
	Dir string
	// Enter, unless it is nil, puts the process in a cgroup, as cgroup.Group's method of that name does.
	Enter  func(*syscall.SysProcAttr) (done func(), err error)
	Logger *slog.Logger
}

// Client is hostd's link to the process. It is safe for concurrent use.
type Client struct {
	cfg     Config
	rpc     rpc.Client
	started await.Signal

	mu sync.Mutex
	// running says that the process was there at the last call.
	running bool
	// specs are what the process should have, so that another can be given them.
	specs map[GuestID]Spec
	// inherited has the guests that an earlier hostd left, until Set or Run. If their process was ended, it has their logs.
	inherited map[GuestID][]hostrpc.EgressLine
}

// Open finds the process that an earlier hostd left. If that runs another program, Open ends it, and the first Set starts this one.
func Open(ctx context.Context, cfg Config) (*Client, error) {
	c := &Client{
		cfg: cfg, specs: map[GuestID]Spec{}, inherited: map[GuestID][]hostrpc.EgressLine{},
		rpc: rpc.Client{HTTP: &http.Client{Transport: unixsocket.Transport(filepath.Join(cfg.Dir, socketFile))}, Base: "http://egress"},
	}
	own, err := program()
	if err != nil {
		return nil, err
	}
	found, err := call(ctx, c, getStatus, rpc.Empty{})
	if err != nil {
		return c, nil // there is none
	}
	c.running = found.Program == own
	for _, id := range found.Guests {
		if c.inherited[id] = nil; !c.running {
			c.inherited[id], _ = call(ctx, c, getLog, id) // the upgrade matters more
		}
	}
	if !c.running {
		return c, c.end()
	}
	return c, nil
}

func call[Req, Resp any](ctx context.Context, c *Client, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return m.Call(ctx, c.rpc, req)
}

// isGone reports whether a call's error is no answer of the process.
func isGone(err error) bool { return err != nil && !errors.As(err, new(*rpc.Error)) }

// Inherited reports whether an earlier hostd's process has the guest, or had it until Open.
func (c *Client) Inherited(id GuestID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, ok := c.inherited[id]
	return ok
}

// Set returns once the guest's rules are in force. It does not wait for secrets. Call Remove in the end, even after an error.
func (c *Client) Set(spec Spec) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	req := setRequest{Spec: spec, Log: c.inherited[spec.ID]}
	if c.running {
		_, err = call(context.Background(), c, setGuest, req)
	}
	if !c.running || isGone(err) {
		if err = c.restart(); err == nil {
			_, err = call(context.Background(), c, setGuest, req)
		}
	}
	if err != nil {
		return fmt.Errorf("give the egress proxy the sandbox's rules: %w", err)
	}
	c.specs[spec.ID] = spec
	delete(c.inherited, spec.ID)
	return nil
}

// LostLog is the first line of a log that the process took with it when it died.
func LostLog() []hostrpc.EgressLine {
	return []hostrpc.EgressLine{{At: time.Now(), Denied: true, Reason: "the egress proxy was restarted, and its earlier lines are lost"}}
}

// restart starts the process, unless it answers, and gives it every guest. The caller holds mu.
func (c *Client) restart() error {
	if _, err := call(context.Background(), c, getStatus, rpc.Empty{}); err == nil && c.running {
		return nil
	}
	if c.running {
		c.cfg.Logger.Error("the egress proxy has died, and is being started again", "output", c.lastWords())
	}
	if err := errors.Join(c.end(), c.launch()); err != nil {
		return err
	}
	for _, spec := range c.specs {
		if _, err := call(context.Background(), c, setGuest, setRequest{Spec: spec, Log: LostLog()}); isGone(err) {
			return err
		} else if err != nil {
			c.cfg.Logger.Error("a sandbox has no way out until its rules are set again", "sandbox", spec.Sandbox, "error", err)
		}
	}
	c.running = true
	c.started.Raise()
	return nil
}

// Remove resets the guest's connections, and has the process let go of its namespace, its log and its secrets.
func (c *Client) Remove(id GuestID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.specs, id)
	delete(c.inherited, id)
	_, _ = call(context.Background(), c, removeGuest, id) // it fails only if the process has gone
}

// Log returns the lines of a guest that was Set.
func (c *Client) Log(ctx context.Context, id GuestID) ([]hostrpc.EgressLine, error) {
	return call(ctx, c, getLog, id)
}

// removeInherited removes the guests that this hostd has not adopted.
func (c *Client) removeInherited() {
	c.mu.Lock()
	ids := slices.Collect(maps.Keys(c.inherited))
	c.mu.Unlock()
	for _, id := range ids {
		c.Remove(id)
	}
}

// Close ends the process, unless a guest that runs on still has it. It follows the end of Run.
func (c *Client) Close() (ended bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.rpc.HTTP.CloseIdleConnections()
	if len(c.specs)+len(c.inherited) > 0 {
		return false, nil
	}
	return true, c.end()
}
