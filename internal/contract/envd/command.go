package envd

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"
)

// Command is a program to run in a sandbox.
type Command struct {
	// Cmd is a path, or a name to find on the command's own PATH.
	Cmd  string
	Args []string
	Env  map[string]string
	// Cwd and User are the sandbox's defaults if empty.
	Cwd  string
	User string
	// Stdin keeps the standard input open for SendInput.
	Stdin bool
	// PTY, if set, runs the command on a terminal of that size.
	PTY *Size
	Tag string
	// Exact and InEntrypoint are as in StartRequest.
	Exact, InEntrypoint bool
	// Timeout, if set, kills the command's whole process tree; Wait then returns DeadlineExceeded.
	Timeout time.Duration
}

// Shell returns a command that runs script in a login shell. The agent uses /bin/sh in an image
// that has no bash.
func Shell(script string) Command {
	return Command{Cmd: "/bin/bash", Args: []string{"-l", "-c", script}}
}

// Run starts a command and waits for it. A non-zero exit is not an error. A nil writer discards.
func (c Client) Run(ctx context.Context, cmd Command, stdout, stderr io.Writer) (Exit, error) {
	s, err := c.Start(ctx, cmd)
	if err != nil {
		return Exit{}, err
	}
	return s.Wait(stdout, stderr)
}

// Start starts a command. The end of ctx drops the stream and leaves the command running.
func (c Client) Start(ctx context.Context, cmd Command) (*Stream, error) {
	req := StartRequest{
		Process:      ProcessConfig{Cmd: cmd.Cmd, Args: cmd.Args, Envs: cmd.Env, Cwd: cmd.Cwd},
		Tag:          cmd.Tag,
		Stdin:        &cmd.Stdin,
		Exact:        cmd.Exact,
		InEntrypoint: cmd.InEntrypoint,
	}
	if cmd.PTY != nil {
		req.PTY = &PTY{Size: *cmd.PTY}
	}
	header := rpcHeader(ContentTypeStream, cmd.User)
	if cmd.Timeout > 0 {
		header.Set(HeaderTimeout, strconv.FormatInt(max(cmd.Timeout.Milliseconds(), 1), 10))
	}
	return c.open(ctx, PathStart, header, req)
}

// Connect joins a running or recently ended command. The stream begins with the kept output that
// no earlier stream was sent.
func (c Client) Connect(ctx context.Context, process Selector) (*Stream, error) {
	return c.open(ctx, PathConnect, rpcHeader(ContentTypeStream, ""), ProcessRequest{Process: process})
}

// ConnectAt is Connect from an exact place, such as a dropped stream's Offset. It returns OutOfRange
// if the agent no longer has that output.
func (c Client) ConnectAt(ctx context.Context, process Selector, offset int64) (*Stream, error) {
	header := rpcHeader(ContentTypeStream, "")
	header.Set(HeaderOffset, strconv.FormatInt(offset, 10))
	return c.open(ctx, PathConnect, header, ProcessRequest{Process: process})
}

// SendInput writes to a command's standard input or terminal. It blocks while that is full.
func (c Client) SendInput(ctx context.Context, pid int, data []byte) error {
	return c.Call(ctx, PathSendInput, "", InputRequest{Process: Selector{PID: pid}, Input: Input{Stdin: data}}, &Empty{})
}

// CloseStdin ends the input of a command that has no terminal.
func (c Client) CloseStdin(ctx context.Context, pid int) error {
	return c.Call(ctx, PathCloseStdin, "", ProcessRequest{Process: Selector{PID: pid}}, &Empty{})
}

// Signal signals a command. It returns NotFound if the command has ended.
func (c Client) Signal(ctx context.Context, pid int, signal Signal) error {
	return c.Call(ctx, PathSendSignal, "", SignalRequest{Process: Selector{PID: pid}, Signal: signal}, &Empty{})
}

// Resize changes the size of a command's terminal.
func (c Client) Resize(ctx context.Context, pid int, size Size) error {
	return c.Call(ctx, PathUpdate, "", UpdateRequest{Process: Selector{PID: pid}, PTY: &PTY{Size: size}}, &Empty{})
}

// Stream carries a command's output. Call Wait or Close.
type Stream struct {
	PID int
	// Offset counts the command's output before the next byte of this stream. Wait advances it.
	Offset int64

	res    *http.Response
	frames FrameReader
}

// openStream calls a method that has many replies. The caller closes the response's body.
func (c Client) openStream(ctx context.Context, path string, header http.Header, req any) (*http.Response, error) {
	body, err := json.Marshal(req)
	if err != nil {
		return nil, fmt.Errorf("encode %s: %w", path, err)
	}
	return c.do(ctx, http.MethodPost, path, header, bytes.NewReader(AppendFrame(nil, 0, body)))
}

func (c Client) open(ctx context.Context, path string, header http.Header, req any) (*Stream, error) {
	res, err := c.openStream(ctx, path, header, req)
	if err != nil {
		return nil, err
	}
	s := &Stream{res: res, frames: FrameReader{R: res.Body, MaxBytes: maxFrameBytes}}
	s.Offset, _ = strconv.ParseInt(res.Header.Get(HeaderOffset), 10, 64) // absent means zero
	event, err := s.next()
	if err == nil && event.Start == nil {
		err = Errorf(Internal, "the command's stream did not begin with its PID")
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	s.PID = event.Start.PID
	return s, nil
}

// Wait copies the output until the command ends, and closes the stream. A terminal's output goes to
// stdout. A nil writer discards. A stream that breaks is Unavailable.
func (s *Stream) Wait(stdout, stderr io.Writer) (Exit, error) {
	defer s.Close()
	for {
		event, err := s.next()
		if err != nil {
			return Exit{}, err
		}
		if d := event.Data; d != nil {
			if err := errors.Join(s.copy(stdout, d.Stdout), s.copy(stderr, d.Stderr), s.copy(stdout, d.PTY)); err != nil {
				return Exit{}, fmt.Errorf("copy the command's output: %w", err)
			}
		}
		if end := event.End; end != nil {
			// Reading the trailer lets the connection be used again. The result is known either way.
			_, _ = io.CopyN(io.Discard, s.res.Body, maxErrorBytes)
			end.Status, end.Error = clip(end.Status), clip(end.Error)
			return *end, nil
		}
	}
}

// Close drops the stream. The command goes on.
func (s *Stream) Close() { _ = s.res.Body.Close() }

func (s *Stream) copy(w io.Writer, data []byte) error {
	if w != nil && len(data) > 0 {
		if _, err := w.Write(data); err != nil {
			return err
		}
	}
	s.Offset += int64(len(data))
	return nil
}

func (s *Stream) next() (ProcessEvent, error) {
	var message ProcessResponse
	err := readMessage(s.res, &s.frames, &message)
	return message.Event, err
}

// readMessage decodes the next message of a stream that ends only with an error, or after a message that says so.
func readMessage(res *http.Response, frames *FrameReader, message any) error {
	flags, payload, err := frames.Next()
	switch {
	case errors.Is(err, InvalidArgument):
		return Errorf(Internal, "read the command's stream: %v", err)
	case errors.Is(err, io.EOF):
		return broken(res.Request.Context(), io.ErrUnexpectedEOF)
	case err != nil:
		return broken(res.Request.Context(), err)
	}
	var trailer Trailer
	if flags == FlagEnd {
		message = &trailer
	}
	switch err := json.Unmarshal(payload, message); {
	case err != nil:
		return Errorf(Internal, "decode the command's stream: %.200v", err)
	case flags != FlagEnd:
		return nil
	case trailer.Error != nil:
		return Errorf(trailer.Error.Code, "%s", clip(trailer.Error.Message))
	default:
		return Errorf(Internal, "the command's stream ended without an exit status")
	}
}
