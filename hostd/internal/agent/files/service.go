// Package files serves envd's filesystem.Filesystem and /files, and Warren's own /archive.
//
// Calls work with the agent's own rights. Their user decides where relative paths start, and who
// owns what they create.
package files

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const maxListEntries = 100_000

// Service owns the watchers that callers poll.
type Service struct {
	accounts *account.Directory

	mu       sync.Mutex
	watchers map[string]*watcher
}

// New returns a service without watchers.
func New(accounts *account.Directory) *Service {
	return &Service{accounts: accounts, watchers: map[string]*watcher{}}
}

// Close stops the watchers. No call may be in progress.
func (s *Service) Close() {
	for _, w := range s.watchers {
		w.close()
	}
}

// Register adds the service's routes.
func (s *Service) Register(mux *http.ServeMux) {
	mux.HandleFunc("GET "+envd.PathFiles, s.download)
	mux.HandleFunc("POST "+envd.PathFiles, s.upload)
	mux.HandleFunc("GET "+envd.PathArchive, s.sendArchive)
	mux.HandleFunc("PUT "+envd.PathArchive, s.extractArchive)
	serve.Unary(mux, envd.PathLstat, lstat)
	serve.Unary(mux, envd.PathStat, s.stat)
	serve.Unary(mux, envd.PathListDir, s.listDir)
	serve.Unary(mux, envd.PathMakeDir, s.makeDir)
	serve.Unary(mux, envd.PathMove, s.move)
	serve.Unary(mux, envd.PathRemove, s.remove)
	serve.ServerStream(mux, envd.PathWatchDir, s.watchDir)
	serve.Unary(mux, envd.PathCreateWatcher, s.createWatcher)
	serve.Unary(mux, envd.PathGetWatcherEvents, s.getWatcherEvents)
	serve.Unary(mux, envd.PathRemoveWatcher, s.removeWatcher)
}

func (s *Service) resolve(userSpec, path string) (account.User, string, error) {
	user, err := s.accounts.Lookup(userSpec)
	if err != nil {
		return user, "", err
	}
	path, err = s.accounts.Resolve(user, path)
	return user, path, err
}

// missing reports whether err says that a path names nothing, which includes a path through a file.
func missing(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) }

// lookupError is the error for a path that should exist.
func lookupError(path string, err error) error {
	if missing(err) {
		return envd.Errorf(envd.NotFound, "path '%s' does not exist", path)
	}
	return err
}

func requireDir(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return lookupError(path, err)
	}
	if !info.IsDir() {
		return envd.Errorf(envd.InvalidArgument, "path '%s' is not a directory", path)
	}
	return nil
}

func (s *Service) entry(path string) (envd.EntryResponse, error) {
	entry, err := describe(path, s.accounts.Names())
	return envd.EntryResponse{Entry: entry}, lookupError(path, err)
}

func (s *Service) stat(_ context.Context, call serve.Call, req envd.PathRequest) (envd.EntryResponse, error) {
	_, path, err := s.resolve(call.User, req.Path)
	if err != nil {
		return envd.EntryResponse{}, err
	}
	return s.entry(path)
}

func (s *Service) listDir(ctx context.Context, call serve.Call, req envd.ListDirRequest) (envd.ListDirResponse, error) {
	resp := envd.ListDirResponse{Entries: []envd.Entry{}}
	_, root, err := s.resolve(call.User, req.Path)
	if err != nil {
		return resp, err
	}
	if err := requireDir(root); err != nil {
		return resp, err
	}
	names := s.accounts.Names()
	var walk func(dir string, depth uint32) error
	walk = func(dir string, depth uint32) error {
		children, err := os.ReadDir(dir)
		if err != nil {
			return err
		}
		for _, child := range children {
			if len(resp.Entries) == maxListEntries {
				return envd.Errorf(envd.InvalidArgument, "the listing of '%s' exceeds %d entries: list less of it", root, maxListEntries)
			}
			entry, err := describe(filepath.Join(dir, child.Name()), names)
			if err == nil {
				resp.Entries = append(resp.Entries, entry)
				if child.IsDir() && depth > 1 {
					err = walk(entry.Path, depth-1)
				}
			}
			if err != nil && !missing(err) { // what was removed meanwhile is left out
				return err
			}
		}
		return ctx.Err()
	}
	err = walk(root, req.Depth)
	return resp, err
}

func (s *Service) makeDir(_ context.Context, call serve.Call, req envd.PathRequest) (envd.EntryResponse, error) {
	user, path, err := s.resolve(call.User, req.Path)
	if err != nil {
		return envd.EntryResponse{}, err
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return envd.EntryResponse{}, envd.Errorf(envd.AlreadyExists, "directory '%s' already exists", path)
	}
	err = user.MakeDirs(path)
	if errors.Is(err, fs.ErrExist) { // a dangling link; SDKs would take already_exists for a directory
		err = envd.Errorf(envd.InvalidArgument, "%v", err)
	}
	if err != nil {
		return envd.EntryResponse{}, err
	}
	return s.entry(path)
}

func (s *Service) move(_ context.Context, call serve.Call, req envd.MoveRequest) (envd.EntryResponse, error) {
	if req.Source == "" || req.Destination == "" {
		return envd.EntryResponse{}, envd.Errorf(envd.InvalidArgument, "a move needs a source and a destination")
	}
	user, source, err := s.resolve(call.User, req.Source)
	if err != nil {
		return envd.EntryResponse{}, err
	}
	destination, err := s.accounts.Resolve(user, req.Destination)
	if err != nil {
		return envd.EntryResponse{}, err
	}
	if _, err := os.Lstat(source); err != nil {
		return envd.EntryResponse{}, lookupError(source, err)
	}
	if err := user.MakeDirs(filepath.Dir(destination)); err != nil {
		return envd.EntryResponse{}, err
	}
	if err := os.Rename(source, destination); err != nil {
		return envd.EntryResponse{}, err
	}
	return s.entry(destination)
}

func (s *Service) remove(_ context.Context, call serve.Call, req envd.PathRequest) (envd.Empty, error) {
	_, path, err := s.resolve(call.User, req.Path)
	if err != nil {
		return envd.Empty{}, err
	}
	// Refuse both: they far more often come from an unset variable than from a wish to delete everything.
	if req.Path == "" || path == "/" {
		return envd.Empty{}, envd.Errorf(envd.InvalidArgument, "refusing to remove the empty path or '/'")
	}
	if err := os.RemoveAll(path); err != nil && !missing(err) {
		return envd.Empty{}, err
	}
	return envd.Empty{}, nil
}
