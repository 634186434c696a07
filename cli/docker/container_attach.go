package docker

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	defaultDetachKeys = "ctrl-p,ctrl-q"
	inputChunkBytes   = 256 << 10
	// attachLag is how long after a container's end an attach may need to reach the guest again.
	attachLag = 2 * longestPause
)

// errDetached ends an attach whose client has asked for that, or has gone. The container goes on.
var errDetached = errors.New("the client has detached")

func (cs *containers) serveAttach(r *engine.Request, c *box) error {
	keys, err := parseDetachKeys(cmp.Or(r.Query.Get("detachKeys"), defaultDetachKeys))
	if err != nil {
		return err
	}
	release := c.hold()
	defer release()
	c.update(func() { c.attaches++ })
	ctx, cancel := context.WithCancelCause(cs.life)
	defer cancel(nil)
	req := envd.FollowRequest{Output: true, From: envd.FromNow, Paced: true}
	if r.Bool("logs") {
		req.From = 0
	}
	stream, wantInput := r.Bool("stream"), r.Bool("stdin") && c.Config.OpenStdin
	var (
		conn   *engine.Conn
		before *envd.EntrypointStatus
		input  sync.WaitGroup
		ran    bool
	)
	err = cs.follow(ctx, c, req, false, func(e envd.EntrypointEvent) (done bool, err error) {
		// Only now, since the client takes the answer to mean that it can start the container and miss nothing.
		if conn == nil {
			if conn, err = r.Hijack(c.Config.Tty); err != nil {
				return true, err
			}
		}
		if out := e.Output; out != nil {
			if _, err := selectStream(r, conn.Output, out.Stderr).Write(out.Data); err != nil {
				return true, errDetached
			}
		}
		if e.Status == nil {
			return false, nil
		}
		before, ran = cmp.Or(before, e.Status), ran || e.Status.Running()
		if pid := e.Status.PID; pid != 0 && wantInput && stream {
			wantInput = false
			input.Go(func() {
				if err := cs.copyInput(ctx, c, pid, conn.Stdin, keys); err != nil {
					cancel(err)
				}
			})
		}
		// A container that is due to be removed has no next run to wait for.
		due := c.Host.AutoRemove && e.Status.Ends > 0 && !e.Status.Running()
		return !stream || due || e.Status.Ends > before.Ends, nil
	})
	if cause := context.Cause(ctx); err != nil && cause != nil {
		err = cause
	}
	failed := conn != nil && err != nil && !errors.Is(err, errDetached)
	c.update(func() {
		if c.attaches--; failed && (ran || !isGone(err)) {
			c.lost = fmt.Errorf("the container's output is incomplete: %w", err)
		}
	})
	if conn == nil {
		return err
	}
	if failed && !isGone(err) {
		conn.Fail(err)
	}
	cancel(nil)
	release()
	conn.Close()
	input.Wait()
	return nil
}

// attached returns the number of attaches, why the last one that failed did, and a channel that is closed at a change.
func (c *box) attached() (count int, changed <-chan struct{}, lost error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.attaches, c.changed, c.lost
}

// awaitAttaches gives the attaches of a container that has ended a while to finish. It returns why the last one that
// failed did.
func (c *box) awaitAttaches(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, attachLag)
	defer cancel()
	for {
		count, changed, lost := c.attached()
		if count == 0 || ctx.Err() != nil {
			return lost
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// selectStream returns where output goes, which is nowhere unless the request asks for its kind.
func selectStream(r *engine.Request, to engine.Output, stderr bool) io.Writer {
	switch {
	case stderr && r.Bool("stderr"):
		return to.Stderr
	case !stderr && r.Bool("stdout"):
		return to.Stdout
	}
	return io.Discard
}

// copyInput passes a client's input to the container's process. An error ends the attach.
func (cs *containers) copyInput(ctx context.Context, c *box, pid int, from io.Reader, keys []byte) error {
	detach := detacher{keys: keys}
	buf := make([]byte, inputChunkBytes)
	for open := true; ; {
		n, readErr := from.Read(buf)
		data, detached := buf[:n], false
		if c.Config.Tty {
			data, detached = detach.filter(data)
		}
		if open && len(data) > 0 {
			err := c.Agent.SendInput(ctx, pid, data)
			// A process that has closed its input, or has exited, wants no more.
			if open = err == nil; !open && !errors.Is(err, envd.NotFound) && !errors.Is(err, envd.FailedPrecondition) {
				return fmt.Errorf("pass on the input: %w", cs.explain(ctx, c, err))
			}
		}
		switch {
		case detached, readErr != nil && (c.Config.Tty || !c.Config.StdinOnce):
			return errDetached
		case readErr != nil:
			if err := c.Agent.CloseStdin(ctx, pid); err != nil && !errors.Is(err, envd.NotFound) {
				return fmt.Errorf("close the input: %w", cs.explain(ctx, c, err))
			}
			return nil
		}
	}
}

// parseDetachKeys reads a list such as "ctrl-p,q".
func parseDetachKeys(text string) (keys []byte, _ error) {
	for key := range strings.SplitSeq(text, ",") {
		letter, control := strings.CutPrefix(key, "ctrl-")
		switch letter = strings.ToUpper(letter); {
		case len(key) == 1:
			keys = append(keys, key[0])
		case key == "DEL":
			keys = append(keys, 0x7f)
		case control && len(letter) == 1 && '@' <= letter[0] && letter[0] <= '_':
			keys = append(keys, letter[0]-'@')
		default:
			return nil, engine.Invalid("Invalid detach keys (%.100s) provided", text)
		}
	}
	return keys, nil
}

// detacher looks for the keys in a terminal's input.
type detacher struct {
	keys []byte
	// held may be the beginning of the keys.
	held []byte
}

// filter returns the input that is to be passed on, and whether the keys came after it.
func (d *detacher) filter(data []byte) (pass []byte, found bool) {
	for _, b := range data {
		for d.held = append(d.held, b); !bytes.HasPrefix(d.keys, d.held); d.held = d.held[1:] {
			pass = append(pass, d.held[0])
		}
		if len(d.held) == len(d.keys) {
			return pass, true
		}
	}
	return pass, false
}
