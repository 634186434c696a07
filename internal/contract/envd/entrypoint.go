package envd

import (
	"context"
	"errors"
	"net/http"
	"time"
)

// The routes of the entrypoint, which are Warren's addition. The entrypoint is a sandbox's main process. The agent keeps
// its state and the end of its output for as long as the guest's memory lasts, through all its runs.
const (
	PathEntrypointStart  = "/warren.Entrypoint/Start"
	PathEntrypointStop   = "/warren.Entrypoint/Stop"
	PathEntrypointStatus = "/warren.Entrypoint/Status"
	PathEntrypointWatch  = "/warren.Entrypoint/Watch"
)

// EntrypointTag selects the running entrypoint in the calls that give a command input, a signal or a terminal's size.
const EntrypointTag = "warren-entrypoint"

// EntrypointRequest is the request of PathEntrypointStart. The zero value runs the image's ENTRYPOINT and CMD.
type EntrypointRequest struct {
	// Entrypoint is the image's if it is nil. Cmd is the image's if both are absent.
	Entrypoint *[]string `json:"entrypoint,omitempty"`
	Cmd        []string  `json:"cmd,omitempty"`
	// User and Cwd are the image's if empty. A missing directory is created.
	User string `json:"user,omitempty"`
	Cwd  string `json:"cwd,omitempty"`
	// Env is added to the sandbox's variables.
	Env   map[string]string `json:"env,omitempty"`
	PTY   *PTY              `json:"pty,omitempty"`
	Stdin bool              `json:"stdin,omitempty"`
	// Once makes the call do nothing if the entrypoint has been started before.
	Once bool `json:"once,omitempty"`
	// EndsAll kills all other commands, and all that they started, when the entrypoint exits.
	EndsAll bool `json:"ends_all,omitempty"`
	// Restart stops an entrypoint that runs. Without it, that one makes the call AlreadyExists.
	Restart *StopRequest  `json:"restart,omitempty"`
	Setup   *MachineSetup `json:"setup,omitempty"`
}

// MachineSetup is what the agent changes in the guest before it starts the entrypoint.
type MachineSetup struct {
	Hostname string `json:"hostname,omitempty"`
	// Hosts are lines to add to /etc/hosts, and Resolver replaces /etc/resolv.conf.
	Hosts    []string `json:"hosts,omitempty"`
	Resolver string   `json:"resolver,omitempty"`
	// Sysctls has names such as "net.ipv4.ip_forward".
	Sysctls map[string]string `json:"sysctls,omitempty"`
	// Tmpfs has, for each path, the options of an empty file system in memory to mount there.
	Tmpfs map[string]string `json:"tmpfs,omitempty"`
}

// StopRequest is the request of PathEntrypointStop.
type StopRequest struct {
	Signal Signal `json:"signal"`
	// Grace is the time after which SIGKILL follows, even if the caller has gone. If it is negative, none does.
	Grace time.Duration `json:"grace"`
}

// StopResponse is the reply of PathEntrypointStop.
type StopResponse struct {
	WasRunning bool             `json:"was_running,omitempty"`
	Status     EntrypointStatus `json:"status"`
}

// EntrypointStatus says whether the entrypoint runs, and how it last ended.
type EntrypointStatus struct {
	// PID is zero unless it runs.
	PID int `json:"pid,omitempty"`
	// Restarting says that a start follows the end of the run.
	Restarting bool      `json:"restarting,omitempty"`
	StartedAt  time.Time `json:"started_at,omitzero"`
	// Ends counts the runs that have ended, and the starts that have failed. The next fields describe the last.
	Ends       int       `json:"ends,omitempty"`
	FinishedAt time.Time `json:"finished_at,omitzero"`
	// ExitCode is as a shell would report it.
	ExitCode  int  `json:"exit_code,omitempty"`
	OOMKilled bool `json:"oom_killed,omitempty"`
	// Error says why it could not start.
	Error string `json:"error,omitempty"`
	// Offset counts the output so far, or in a Watch the output before the next event.
	Offset int64 `json:"offset,omitempty"`
}

// Running reports whether the entrypoint runs, or is about to again.
func (s EntrypointStatus) Running() bool { return s.PID != 0 || s.Restarting }

// EntrypointDetails is the reply of PathEntrypointStatus.
type EntrypointDetails struct {
	EntrypointStatus
	// Env holds the sandbox's variables. Entrypoint and Cmd are the image's.
	Env        map[string]string `json:"env,omitempty"`
	Entrypoint []string          `json:"entrypoint,omitempty"`
	Cmd        []string          `json:"cmd,omitempty"`
}

// FromNow is the FollowRequest.From that leaves out the output so far.
const FromNow = -1

// FollowRequest is the request of PathEntrypointWatch.
type FollowRequest struct {
	// Output asks for the output from the offset From on. Zero means the oldest that is kept.
	Output bool  `json:"output,omitempty"`
	From   int64 `json:"from,omitempty"`
	// Paced makes the entrypoint wait for this stream, which otherwise fails with DataLoss if it falls too far behind.
	Paced bool `json:"paced,omitempty"`
}

// EntrypointEvent has at most one field set. The first Status follows the output so far, and each change brings another,
// after the output that came before it.
type EntrypointEvent struct {
	Output *EntrypointOutput `json:"output,omitempty"`
	Status *EntrypointStatus `json:"status,omitempty"`
}

// EntrypointOutput is what the entrypoint wrote at one time.
type EntrypointOutput struct {
	// At is in Unix nanoseconds, and Offset is that of the first byte.
	At     int64  `json:"at"`
	Offset int64  `json:"offset"`
	Stderr bool   `json:"stderr"`
	Data   []byte `json:"data"`
}

// StartEntrypoint starts the entrypoint, and returns once its program runs.
func (c Client) StartEntrypoint(ctx context.Context, req EntrypointRequest) (status EntrypointStatus, err error) {
	err = c.Call(ctx, PathEntrypointStart, "", req, &status)
	return status, explainOldAgent(err)
}

// StopEntrypoint signals the entrypoint if it runs, and waits for its end.
func (c Client) StopEntrypoint(ctx context.Context, req StopRequest) (resp StopResponse, err error) {
	err = c.Call(ctx, PathEntrypointStop, "", req, &resp)
	return resp, explainOldAgent(err)
}

// Entrypoint describes the entrypoint.
func (c Client) Entrypoint(ctx context.Context) (details EntrypointDetails, err error) {
	err = c.Call(ctx, PathEntrypointStatus, "", Empty{}, &details)
	return details, explainOldAgent(err)
}

// Watch carries the entrypoint's output and changes, until Close or the end of its context.
type Watch struct {
	res    *http.Response
	frames FrameReader
}

// WatchEntrypoint opens a Watch. The entrypoint need not have started.
func (c Client) WatchEntrypoint(ctx context.Context, req FollowRequest) (*Watch, error) {
	res, err := c.openStream(ctx, PathEntrypointWatch, rpcHeader(ContentTypeStream, ""), req)
	if err != nil {
		return nil, explainOldAgent(err)
	}
	return &Watch{res: res, frames: FrameReader{R: res.Body, MaxBytes: maxFrameBytes}}, nil
}

// Next waits for an event. A stream that breaks is Unavailable.
func (w *Watch) Next() (event EntrypointEvent, err error) {
	err = readMessage(w.res, &w.frames, &event)
	return event, err
}

// Close drops the stream.
func (w *Watch) Close() { _ = w.res.Body.Close() }

// explainOldAgent rewords the answer of an agent that lacks the routes. They never answer NotFound themselves.
func explainOldAgent(err error) error {
	if errors.Is(err, NotFound) {
		return Errorf(Unimplemented, "the sandbox's agent is from an earlier release of Warren, and cannot run an entrypoint: "+
			"build the template again, or run `warren image evict` for an image")
	}
	return err
}
