//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"
)

// event is a line of JSON from the runner to the host. An empty one is a heartbeat. The status
// travels with the output, so it cannot overtake it, and no test can print one.
type event struct {
	Output []byte `json:",omitempty"`
	Status *int   `json:",omitempty"`
}

// eventWriter sends what is written to it as output.
type eventWriter struct {
	mu sync.Mutex
	to io.Writer
}

func (w *eventWriter) send(e event) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return json.NewEncoder(w.to).Encode(e)
}

func (w *eventWriter) Write(p []byte) (int, error) {
	if err := w.send(event{Output: p}); err != nil {
		return 0, err
	}
	return len(p), nil
}

// runRunner carries out the plan in dir. It beats until the host, given the status, ends it.
func runRunner(dir string) error {
	p, err := readPlan(dir)
	if err != nil {
		return err
	}
	events := &eventWriter{to: os.Stdout}
	done := make(chan int)
	go func() { done <- p.run(events) }()
	for beat := time.Tick(5 * time.Second); err == nil; {
		select {
		case <-beat:
			err = events.send(event{})
		case status := <-done:
			err = events.send(event{Status: &status})
		}
	}
	return err
}

// run runs every command, and returns the exit status of the first that fails.
func (p plan) run(output io.Writer) (status int) {
	for _, c := range p.Commands {
		start := time.Now()
		err := c.run(p.Env, output)
		seconds := time.Since(start).Seconds()
		if err == nil {
			fmt.Fprintf(output, "ok  \t%s\t%.1fs\n", c.Name, seconds)
			continue
		}
		fmt.Fprintf(output, "FAIL\t%s\t%.1fs\t%v\n", c.Name, seconds, err)
		if status == 0 {
			status = 1
			if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
				status = exit.ExitCode()
			}
		}
	}
	return status
}

func (c command) run(env []string, output io.Writer) error {
	ctx, cancel := context.WithTimeout(context.Background(), c.Limit)
	defer cancel()
	cmd := exec.CommandContext(ctx, c.Args[0], c.Args[1:]...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = c.Dir, env, output, output
	cmd.WaitDelay = 10 * time.Second // for children that keep the output open
	switch err := cmd.Run(); {
	case err == nil || errors.Is(err, exec.ErrWaitDelay):
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("still running after %s", c.Limit)
	default:
		return err
	}
}
