//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/jsonfile"
)

const planFile = "plan.json"

// plan is what the runner does.
type plan struct {
	Env      []string
	Commands []command
	// Copies are the paths at which the machine finds the payload's copies/0, copies/1 and so on.
	Copies []string
	// Systemd makes systemd the machine's init.
	Systemd bool
}

type command struct {
	Name  string
	Dir   string
	Args  []string
	Limit time.Duration
}

func (p plan) limit() (total time.Duration) {
	for _, c := range p.Commands {
		total += c.Limit
	}
	return total
}

func (p plan) write(dir string) error { return jsonfile.Write(filepath.Join(dir, planFile), p, 0o600) }

func readPlan(dir string) (p plan, err error) {
	err = jsonfile.Read(filepath.Join(dir, planFile), &p)
	return p, err
}

// buildTests compiles the tests into dir/tests, and returns the plan that runs them once dir is at
// seenAs.
func buildTests(ctx context.Context, o options, root, dir, seenAs string) (plan, error) {
	p := plan{Env: []string{"WARREN_TEST_VMM=firecracker", "LAB_TESTS=" + filepath.Join(seenAs, "tests")}}
	var listing string
	if len(o.packages) > 0 {
		const format = "{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}"
		var err error
		if listing, err = goTool(ctx, append([]string{"list", "-f", format}, o.packages...)...); err != nil {
			return p, err
		}
		if listing == "" {
			return p, fmt.Errorf("there are no tests in %s", strings.Join(o.packages, " "))
		}
	}
	for line := range strings.Lines(listing) {
		source := strings.TrimSuffix(line, "\n")
		name := strings.TrimPrefix(source, root+"/")
		binary := filepath.Join("tests", strings.ReplaceAll(name, "/", "-")+".test")
		if _, err := goTool(ctx, "test", "-c", "-vet=off", "-ldflags=-s -w", "-o", filepath.Join(dir, binary), source); err != nil {
			return p, err
		}
		p.Commands = append(p.Commands, command{
			Name: name, Dir: source,
			Args: []string{filepath.Join(seenAs, binary), "-test.run=" + o.run, "-test.skip=" + o.skip,
				"-test.count=" + strconv.Itoa(o.count), "-test.v=" + strconv.FormatBool(o.verbose),
				"-test.timeout=" + o.timeout.String(), "-test.paniconexit0"},
			Limit: o.timeout + time.Minute, // a test's own timeout prints its stacks
		})
	}
	if o.shell != "" {
		p.Commands = []command{{Name: "sh", Dir: root, Args: []string{"/bin/bash", "-c", o.shell}, Limit: o.timeout}}
	}
	return p, nil
}

func moduleRoot(ctx context.Context) (string, error) {
	file, err := goTool(ctx, "env", "GOMOD")
	if err == nil && filepath.Base(file) != "go.mod" {
		err = errors.New("run it inside Warren's source tree")
	}
	return filepath.Dir(file), err
}

// programsDir is where Warren's programs are, if they were built.
func programsDir(root string) (string, error) {
	return filepath.Abs(cmp.Or(os.Getenv("WARREN_TEST_BIN"), filepath.Join(root, "bin")))
}

// goTool runs go so that what it builds is static.
func goTool(ctx context.Context, args ...string) (string, error) {
	return runTool(ctx, []string{"CGO_ENABLED=0"}, "go", args...)
}

func runTool(ctx context.Context, env []string, program string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env, cmd.Stderr, cmd.WaitDelay = append(os.Environ(), env...), &stderr, time.Second
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w\n%s", program, strings.Join(args, " "), err, strings.TrimSpace(stderr.String()))
	}
	return strings.TrimSpace(string(output)), nil
}
