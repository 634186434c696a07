package docker

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// logTimeLayout has all nine digits of the fraction, as Docker's does.
const logTimeLayout = "2006-01-02T15:04:05.000000000Z07:00"

// A guest decides how much it sends before tail can be applied. Each piece counts as its length plus pieceOverhead.
const maxHeldBytes, pieceOverhead = 64 << 20, 64

// logPiece is a line of a container's output, or as much of one as was written at once.
type logPiece struct {
	to     io.Writer
	text   []byte
	begins bool
}

// logPrinter selects and formats a container's output.
type logPrinter struct {
	since, until time.Time
	timestamps   bool
	// tail, unless it is negative, is the number of lines to hold back until flush. Earlier ones are dropped.
	tail      int
	held      []logPiece
	heldLines int
	heldBytes int
	// midLine says of stdout, and of stderr, that the last line has not ended.
	midLine map[bool]bool
}

// parseLogTime reads Unix seconds with an optional fraction. Zero means no time.
func parseLogTime(text string) (time.Time, error) {
	whole, fraction, _ := strings.Cut(cmp.Or(text, "0"), ".")
	seconds, badSeconds := strconv.ParseInt(whole, 10, 64)
	nanos, badNanos := strconv.ParseUint((fraction + "000000000")[:9], 10, 32)
	if badSeconds != nil || badNanos != nil {
		return time.Time{}, engine.Invalid("%.100q is not a time in Unix seconds", text)
	}
	if seconds == 0 && nanos == 0 {
		return time.Time{}, nil
	}
	return time.Unix(seconds, int64(nanos)), nil
}

func newLogPrinter(r *engine.Request) (*logPrinter, error) {
	if !r.Bool("stdout") && !r.Bool("stderr") {
		return nil, engine.Invalid("Bad parameters: you must choose at least one stream")
	}
	p := &logPrinter{timestamps: r.Bool("timestamps"), tail: -1, midLine: map[bool]bool{}}
	var badSince, badUntil error
	if text := r.Query.Get("tail"); text != "" && text != "all" {
		var err error
		if p.tail, err = strconv.Atoi(text); err != nil {
			return nil, engine.Invalid("tail is %.100q, and must be a number or \"all\"", text)
		}
	}
	p.since, badSince = parseLogTime(r.Query.Get("since"))
	p.until, badUntil = parseLogTime(r.Query.Get("until"))
	return p, cmp.Or(badSince, badUntil)
}

// checkWhole fails if the guest has dropped output that was asked for. oldest is the first that it still has.
func (p *logPrinter) checkWhole(oldest *envd.EntrypointOutput) error {
	if oldest == nil || oldest.Offset == 0 || p.tail >= 0 || time.Unix(0, oldest.At).Before(p.since) {
		return nil
	}
	return engine.Errorf(http.StatusGone, "the first %d bytes of the log are no longer kept: ask for its end with --tail, "+
		"or attach to the container to get all of its output", oldest.Offset)
}

// print sends each line as a frame of its own, since clients read them so.
func (p *logPrinter) print(out *envd.EntrypointOutput, to io.Writer) error {
	at := time.Unix(0, out.At)
	if to == io.Discard || at.Before(p.since) || !p.until.IsZero() && at.After(p.until) {
		return nil
	}
	for line := range bytes.Lines(out.Data) {
		piece := logPiece{to, line, !p.midLine[out.Stderr]}
		if p.midLine[out.Stderr] = line[len(line)-1] != '\n'; piece.begins && p.timestamps {
			piece.text = append([]byte(at.UTC().Format(logTimeLayout)+" "), line...)
		}
		if p.tail >= 0 {
			if p.hold(piece); p.heldBytes > maxHeldBytes {
				return fmt.Errorf("the last %d lines take more than %d MiB: ask for fewer, or for all", p.tail, maxHeldBytes>>20)
			}
		} else if _, err := to.Write(piece.text); err != nil {
			return err
		}
	}
	return nil
}

func (p *logPrinter) hold(piece logPiece) {
	p.heldBytes += len(piece.text) + pieceOverhead
	if p.held = append(p.held, piece); piece.begins {
		p.heldLines++
	}
	for len(p.held) > 0 && (p.heldLines > p.tail || !p.held[0].begins) {
		if p.held[0].begins {
			p.heldLines--
		}
		p.heldBytes -= len(p.held[0].text) + pieceOverhead
		p.held = p.held[1:]
	}
}

// flush sends what was held back. Later output is sent at once.
func (p *logPrinter) flush() error {
	for _, piece := range p.held {
		if _, err := piece.to.Write(piece.text); err != nil {
			return err
		}
	}
	p.held, p.tail = nil, -1
	return nil
}

func (cs *containers) serveLogs(r *engine.Request, c *box) error {
	p, err := newLogPrinter(r)
	if err != nil {
		return err
	}
	if c.Host.LogConfig.Type == "none" {
		return engine.Errorf(http.StatusNotImplemented, "configured logging driver does not support reading")
	}
	defer c.hold()()
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	var reply *engine.Output
	var timer *time.Timer
	caughtUp := false
	err = cs.follow(ctx, c, envd.FollowRequest{Output: true}, false, func(e envd.EntrypointEvent) (bool, error) {
		if reply == nil {
			if err := p.checkWhole(e.Output); err != nil {
				return true, err
			}
			reply = new(r.BeginOutput(c.Config.Tty))
		}
		switch {
		case e.Output != nil:
			return false, p.print(e.Output, selectStream(r, *reply, e.Output.Stderr))
		case e.Status == nil:
			return false, nil
		case timer == nil && !p.until.IsZero():
			timer = time.AfterFunc(time.Until(p.until), cancel)
		}
		caughtUp = true
		return !r.Bool("follow") || !e.Status.Running(), p.flush()
	})
	if timer != nil {
		timer.Stop()
	}
	if reply == nil {
		return err
	}
	// A removal ends the log of a follower, as in Docker.
	if err != nil && ctx.Err() == nil && (!isGone(err) || !caughtUp) {
		reply.Fail(err)
		panic(http.ErrAbortHandler) // docker-py, and any reader of a terminal's log, would take the message for output
	}
	return nil
}
