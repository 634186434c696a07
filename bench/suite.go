package bench

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/internal/atomicfile"
)

const (
	suiteName   = "all"
	suiteFormat = 1
)

// Suite is the outcome of `warren bench all`.
type Suite struct {
	Benchmark string    `json:"benchmark"`
	Format    int       `json:"format"`
	Started   time.Time `json:"started"`
	// Benchmarks holds what each one prints by itself, by name.
	Benchmarks map[string]json.RawMessage `json:"benchmarks"`
	// Failures says why the others have no result, or why one did not end cleanly.
	Failures map[string]string `json:"failures,omitempty"`
}

// SuiteConfig describes a run of several benchmarks. Zero samples means each one's default.
type SuiteConfig struct {
	Config
	// Only names the benchmarks to run. Empty means all.
	Only []string
	// Save, if set, is a file that has the results so far after each benchmark.
	Save string
	// Program is `warren`.
	Program string
}

// RunSuite runs each benchmark in a process of its own, so that a crash of one loses no other's
// results. Unless the config is refused, it returns the results so far even with an error.
func RunSuite(ctx context.Context, cfg SuiteConfig) (*Suite, error) {
	chosen := All()
	for _, name := range cfg.Only {
		if !slices.ContainsFunc(chosen, func(b Benchmark) bool { return b.Name == name }) {
			return nil, fmt.Errorf("there is no benchmark %q; `warren bench --help` lists them", name)
		}
	}
	if cfg.Samples != 0 {
		if err := checkSamples(cfg.Samples); err != nil {
			return nil, err
		}
	}
	chosen = slices.DeleteFunc(chosen, func(b Benchmark) bool { return len(cfg.Only) > 0 && !slices.Contains(cfg.Only, b.Name) })
	if err := checkVMM(cfg.HostFlags); err != nil && len(cfg.Only) == 0 {
		_, _ = fmt.Fprintf(cfg.Progress, "all: leaving out %s: %v\n", VMMName, err)
		chosen = slices.DeleteFunc(chosen, func(b Benchmark) bool { return b.Name == VMMName })
	}
	s := &Suite{suiteName, suiteFormat, time.Now().UTC().Truncate(time.Second), map[string]json.RawMessage{}, map[string]string{}}
	for _, b := range chosen {
		s.Failures[b.Name] = "the run ended before it did"
	}
	if err := s.save(cfg.Save); err != nil {
		return nil, err
	}
	var errs []error
	for i, b := range chosen {
		if ctx.Err() != nil {
			return s, context.Cause(ctx)
		}
		_, _ = fmt.Fprintf(cfg.Progress, "all: %d/%d, %s, after %s\n", i+1, len(chosen), b.Name, time.Since(s.Started).Round(time.Second))
		output, err := cfg.runInChild(ctx, b)
		if json.Valid(output) {
			s.Benchmarks[b.Name] = output
		} else if err == nil {
			err = errors.New("it printed no result")
		}
		if delete(s.Failures, b.Name); err != nil {
			s.Failures[b.Name] = err.Error()
			errs = append(errs, fmt.Errorf("%s failed: %w", b.Name, err))
		}
		errs = append(errs, s.save(cfg.Save))
	}
	return s, errors.Join(errs...)
}

func (s *Suite) save(path string) error {
	if path == "" {
		return nil
	}
	data, err := json.MarshalIndent(s, "", "  ")
	if err == nil {
		err = atomicfile.Write(path, append(data, '\n'), 0o644)
	}
	if err != nil {
		return fmt.Errorf("save the results in %s: %w", path, err)
	}
	return nil
}

// runInChild runs one benchmark as a child process. It returns the child's standard output, and the first line of its error.
func (cfg SuiteConfig) runInChild(ctx context.Context, b Benchmark) ([]byte, error) {
	args := []string{"bench", b.Name, "--output=json", fmt.Sprint("--samples=", cmp.Or(cfg.Samples, b.Samples)), fmt.Sprint("--small=", cfg.Small)}
	if b.HasVMs() {
		args = append(args, dev.FlagArgs(cfg.HostFlags)...)
	}
	var stdout bytes.Buffer
	cmd := childCommand(ctx, cfg.Program, args...)
	cmd.Stdout = &stdout
	stderr, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	var reason string
	for lines := bufio.NewReader(stderr); err == nil; {
		var line string
		line, err = lines.ReadString('\n')
		_, _ = io.WriteString(cfg.Progress, line)
		if message, ok := strings.CutPrefix(line, "warren: "); ok && reason == "" {
			reason = strings.TrimSpace(message)
		}
	}
	if err = cmd.Wait(); err != nil && reason != "" {
		err = errors.New(reason)
	}
	return stdout.Bytes(), err
}
