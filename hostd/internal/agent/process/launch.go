package process

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	bash        = "/bin/bash"
	sh          = "/bin/sh"

	pathVariable = "WARREN_LOGIN_PATH"
)

// ProfileScript belongs in /etc/profile.d. SDKs run commands in a login shell, and most images'
// /etc/profile would replace the PATH that the image or the caller chose.
const ProfileScript = `# Written by Warren at boot: restores the PATH that /etc/profile has just replaced.
if [ -n "${` + pathVariable + `-}" ]; then PATH=$` + pathVariable + `; fi
unset ` + pathVariable + "\n"

// launch is everything that exec needs.
type launch struct {
	user   account.User
	groups []uint32
	path   string
	argv   []string
	env    []string
	dir    string
}

func plan(accounts *account.Directory, userSpec string, req envd.StartRequest) (l launch, err error) {
	config := req.Process
	l.argv = append([]string{config.Cmd}, config.Args...)
	if config.Cmd == "" {
		return l, envd.Errorf(envd.InvalidArgument, "the command is empty")
	}
	if slices.ContainsFunc(l.argv, hasNUL) {
		return l, envd.Errorf(envd.InvalidArgument, "the command contains a NUL byte")
	}
	if l.user, err = accounts.Lookup(userSpec); err != nil {
		return l, err
	}
	if l.groups, err = accounts.Groups(l.user); err != nil {
		return l, err
	}
	if l.dir, err = workdir(accounts, l.user, config.Cwd); err != nil {
		return l, err
	}

	env := map[string]string{"HOME": l.user.Home}
	if !req.Exact {
		env["USER"], env["LOGNAME"] = l.user.Name, l.user.Name
		if req.PTY != nil {
			env["LANG"] = "C.UTF-8" // any locale variable of the image's or the caller's wins over it
		}
	}
	maps.Copy(env, accounts.Defaults().Env)
	maps.Copy(env, config.Envs)
	if path, chosen := env["PATH"]; !chosen {
		env["PATH"] = defaultPath
	} else if !req.Exact && (config.Cmd == bash || config.Cmd == sh) && slices.Contains(config.Args, "-l") {
		env[pathVariable] = path
	}
	for name, value := range env {
		if name == "" || strings.Contains(name, "=") || hasNUL(name) || hasNUL(value) {
			return l, envd.Errorf(envd.InvalidArgument, "the variable %q has an empty name, '=' in its name, or a NUL byte", name)
		}
		l.env = append(l.env, name+"="+value)
	}
	slices.Sort(l.env)

	if config.Cmd == bash && !req.Exact {
		l.path, err = findShell()
		l.argv[0] = l.path
	} else {
		l.path, err = findProgram(config.Cmd, env["PATH"], l.dir)
	}
	return l, err
}

func hasNUL(s string) bool { return strings.IndexByte(s, 0) >= 0 }

// workdir returns the directory to run in. A missing one is an error only if the caller named it.
func workdir(accounts *account.Directory, user account.User, cwd string) (string, error) {
	dir, err := accounts.Resolve(user, cwd)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(dir)
	switch {
	case err == nil && info.IsDir():
		return dir, nil
	case cwd == "" && accounts.Defaults().Workdir == "":
		return "/", nil // a user without a home
	case cwd == "" && errors.Is(err, fs.ErrNotExist):
		return dir, user.MakeDirs(dir) // as a container runtime does for WORKDIR
	case err == nil:
		return "", envd.Errorf(envd.InvalidArgument, "cwd '%s' is not a directory", dir)
	case errors.Is(err, fs.ErrNotExist):
		return "", envd.Errorf(envd.InvalidArgument, "cwd '%s' does not exist", dir)
	default:
		return "", envd.Errorf(envd.InvalidArgument, "cwd: %v", err)
	}
}

// findShell returns what stands in for /bin/bash, which SDKs always ask for.
func findShell() (string, error) {
	for _, shell := range []string{bash, "/usr/bin/bash", "/usr/local/bin/bash", sh} {
		if isProgram(shell) {
			return shell, nil
		}
	}
	return "", envd.Errorf(envd.InvalidArgument, "cannot run a shell command: the image has neither %s nor %s", bash, sh)
}

// findProgram searches the command's own PATH.
func findProgram(name, searchPath, dir string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for entry := range strings.SplitSeq(searchPath, ":") {
		if !filepath.IsAbs(entry) {
			entry = filepath.Join(dir, entry)
		}
		if path := filepath.Join(entry, name); isProgram(path) {
			return path, nil
		}
	}
	return "", execError{envd.Errorf(envd.InvalidArgument, "cannot run '%s': not found in PATH (%s)", name, searchPath), unix.ENOENT}
}

// execError is a refusal that also matches the system's error behind it.
type execError struct {
	error
	cause error
}

func (e execError) Unwrap() []error { return []error{e.error, e.cause} }

func isProgram(path string) bool {
	var stat unix.Stat_t
	return unix.Stat(path, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Mode&0o111 != 0
}

// explain names the cause of a failed fork or exec.
func (l launch) explain(err error) error {
	switch {
	case errors.Is(err, unix.EAGAIN):
		return envd.Errorf(envd.ResourceExhausted, "cannot run '%s': the sandbox is out of PIDs", l.path)
	case errors.Is(err, unix.ENOMEM):
		return envd.Errorf(envd.ResourceExhausted, "cannot run '%s': the sandbox is out of memory", l.path)
	case errors.Is(err, unix.E2BIG):
		return envd.Errorf(envd.InvalidArgument, "cannot run '%s': %v (Linux allows 128 KiB for each argument or variable)", l.path, err)
	default:
		return execError{envd.Errorf(envd.InvalidArgument, "cannot run '%s' as %s in '%s': %v", l.path, l.user.Name, l.dir, err), err}
	}
}
