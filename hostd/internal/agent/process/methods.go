package process

import (
	"context"
	"errors"
	"io"
	"strconv"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const maxSignal = 64

var (
	keepalive    = envd.ProcessResponse{Event: envd.ProcessEvent{Keepalive: &envd.Empty{}}}
	dataPrefixes = [...]string{
		stdout:   `{"event":{"data":{"stdout":"`,
		stderr:   `{"event":{"data":{"stderr":"`,
		terminal: `{"event":{"data":{"pty":"`,
	}
)

const dataSuffix = `"}}}`

func (s *Service) start(ctx context.Context, call serve.Call, req envd.StartRequest, stream *serve.Stream) error {
	if len(req.Tag) > maxTagBytes {
		return envd.Errorf(envd.InvalidArgument, "the tag exceeds %d bytes", maxTagBytes)
	}
	unlock := func() {}
	if e := s.entrypoint; req.InEntrypoint {
		e.gate.RLock()
		if unlock = e.gate.RUnlock; !e.open {
			unlock()
			return envd.Errorf(envd.FailedPrecondition, "the entrypoint is not running")
		}
	}
	c, err := s.spawn(call.User, req)
	if err != nil {
		unlock()
		return err
	}
	ctx, endStream := context.WithCancelCause(ctx)
	defer endStream(nil)
	if call.Timeout > 0 {
		c.timer = time.AfterFunc(call.Timeout, func() { c.expire(call.Timeout, endStream) })
	}
	r, err := c.output.attach(0) // before anything is read, so that nothing is missed
	s.adopt(c)
	unlock()
	if err != nil {
		return err
	}
	return c.follow(ctx, r, stream)
}

func (s *Service) connect(ctx context.Context, call serve.Call, req envd.ProcessRequest, stream *serve.Stream) error {
	offset := int64(unsent)
	if text := call.Header.Get(envd.HeaderOffset); text != "" {
		n, err := strconv.ParseUint(text, 10, 63)
		if err != nil {
			return envd.Errorf(envd.InvalidArgument, "%s is %.40q, not a number of bytes", envd.HeaderOffset, text)
		}
		offset = int64(n)
	}
	res, err := s.findResult(req.Process)
	if err != nil {
		return err
	}
	r, err := res.output.attach(offset)
	if err != nil {
		return err
	}
	stream.Header().Set(envd.HeaderOffset, strconv.FormatInt(r.offset, 10))
	ctx, cancel := call.Context(ctx)
	defer cancel()
	return res.follow(ctx, r, stream)
}

// follow sends the command's events from the reader's position on, and then detaches the reader.
func (res *result) follow(ctx context.Context, r *reader, stream *serve.Stream) error {
	defer r.detach()
	if err := stream.Send(envd.ProcessResponse{Event: envd.ProcessEvent{Start: &envd.Selector{PID: res.pid}}}); err != nil {
		return err
	}
	for ctx.Err() == nil {
		next, last, err := r.peek()
		if err != nil {
			return err
		}
		if len(next.data) > 0 {
			if err := stream.SendBytes(dataPrefixes[next.kind], next.data, dataSuffix); err != nil {
				return err
			}
			r.advance(len(next.data))
		}
		switch {
		case last && res.failure != nil:
			return res.failure
		case last:
			return stream.Send(envd.ProcessResponse{Event: envd.ProcessEvent{End: &res.exit}})
		case len(next.data) == 0:
			if err := stream.Flush(); err != nil {
				return err
			}
			if err := stream.Await(ctx, r.wake, keepalive); err != nil {
				return err
			}
		}
	}
	return context.Cause(ctx)
}

func (s *Service) list(context.Context, serve.Call, envd.Empty) (envd.ListResponse, error) {
	resp := envd.ListResponse{Processes: []envd.ProcessInfo{}}
	for _, c := range s.commands() {
		resp.Processes = append(resp.Processes, envd.ProcessInfo{PID: c.pid, Tag: c.tag, Config: c.config})
	}
	return resp, nil
}

func (s *Service) sendInput(ctx context.Context, _ serve.Call, req envd.InputRequest) (envd.Empty, error) {
	c, err := s.find(req.Process)
	if err != nil {
		return envd.Empty{}, err
	}
	return envd.Empty{}, c.input(ctx, req.Input)
}

func (c *command) input(ctx context.Context, input envd.Input) error {
	if input.PTY == nil {
		return c.stdio.write(ctx, input.Stdin)
	}
	if !c.stdio.pty {
		return envd.Errorf(envd.FailedPrecondition, "the command has no terminal")
	}
	return c.stdio.write(ctx, input.PTY)
}

func (s *Service) streamInput(ctx context.Context, next func() (envd.StreamInputRequest, error)) error {
	var c *command
	for {
		req, err := next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
		case req.Start != nil:
			c, err = s.find(req.Start.Process)
		case req.Data != nil && c == nil:
			err = envd.Errorf(envd.InvalidArgument, "input came before the start message that names the process")
		case req.Data != nil:
			err = c.input(ctx, req.Data.Input)
		}
		if err != nil {
			return err
		}
	}
}

func checkSignal(signal envd.Signal) error {
	if signal < 1 || signal > maxSignal {
		return envd.Errorf(envd.InvalidArgument, "%d is not a signal", signal)
	}
	return nil
}

func (s *Service) sendSignal(_ context.Context, _ serve.Call, req envd.SignalRequest) (envd.Empty, error) {
	if err := checkSignal(req.Signal); err != nil {
		return envd.Empty{}, err
	}
	c, err := s.find(req.Process)
	if err != nil {
		return envd.Empty{}, err
	}
	return envd.Empty{}, c.signal(syscall.Signal(req.Signal))
}

func (s *Service) closeStdin(_ context.Context, _ serve.Call, req envd.ProcessRequest) (envd.Empty, error) {
	c, err := s.find(req.Process)
	if err != nil {
		return envd.Empty{}, err
	}
	if c.stdio.pty {
		return envd.Empty{}, envd.Errorf(envd.FailedPrecondition, "a terminal's input cannot be closed: send Ctrl+D (0x04) instead")
	}
	c.stdio.closeInput()
	return envd.Empty{}, nil
}

func (s *Service) update(_ context.Context, _ serve.Call, req envd.UpdateRequest) (envd.Empty, error) {
	c, err := s.find(req.Process)
	if err != nil || req.PTY == nil {
		return envd.Empty{}, err
	}
	return envd.Empty{}, c.stdio.resize(req.PTY.Size)
}
