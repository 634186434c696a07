package agent

import (
	"archive/tar"
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/hostd/internal/agent/boot"
	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/hostd/internal/agent/kernelstate"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const streamBufferBytes = 256 << 10

func (s *Server) registerBuild() {
	agentapi.MakeWorkdir.Handle(s.mux, func(context.Context, rpc.Empty) (rpc.Empty, error) {
		user, dir, err := s.workdir()
		if err == nil {
			err = user.MakeDirs(dir)
		}
		return rpc.Empty{}, err
	})
	agentapi.AddUser.Handle(s.mux, func(_ context.Context, u agentapi.NewUser) (rpc.Empty, error) { return rpc.Empty{}, s.addUser(u) })
	agentapi.EndStep.Handle(s.mux, func(ctx context.Context, _ rpc.Empty) (rpc.Empty, error) { return rpc.Empty{}, endStep(ctx) })
	agentapi.ReadState.Handle(s.mux, readState)
	s.mux.HandleFunc("POST "+agentapi.PackPath, pack)
	s.mux.HandleFunc("POST "+agentapi.UnpackPath, func(w http.ResponseWriter, r *http.Request) {
		err := s.unpack(r)
		// Drain the body first. Closing with unread data resets the connection, and the caller would lose the error.
		if _, _ = io.Copy(io.Discard, r.Body); err != nil {
			rpc.WriteError(w, err)
		}
	})
}

func (s *Server) workdir() (account.User, string, error) {
	user, err := s.accounts.Lookup("")
	if err != nil {
		return user, "", err
	}
	dir, err := s.accounts.Resolve(user, "")
	return user, dir, err
}

func (s *Server) addUser(u agentapi.NewUser) error {
	user, err := s.accounts.Add(u.Name, "/home")
	if err == nil && u.Sudo {
		err = s.accounts.AllowSudo(user)
	}
	for _, dir := range u.OpenDirs {
		err = errors.Join(err, os.MkdirAll(dir, 0o755), filepath.WalkDir(dir, openToAll))
	}
	return err
}

// openToAll is chmod a+rwX. It skips files, such as setuid programs, whose opening would let any user become root.
func openToAll(path string, entry fs.DirEntry, err error) error {
	if err != nil {
		return err
	}
	info, err := entry.Info()
	if err != nil {
		return err
	}
	mode := info.Mode()
	if !mode.IsDir() && (!mode.IsRegular() || mode&(fs.ModeSetuid|fs.ModeSetgid) != 0) {
		return nil
	}
	if mode |= 0o666; mode.IsDir() || mode&0o111 != 0 {
		mode |= 0o111
	}
	return os.Chmod(path, mode)
}

func argument(r *http.Request, into any) error {
	return json.Unmarshal([]byte(r.URL.Query().Get(agentapi.ArgumentParameter)), into)
}

func (s *Server) unpack(r *http.Request) error {
	var d agentapi.Destination
	if err := argument(r, &d); err != nil {
		return err
	}
	t := filecopy.Target{Path: d.Path, Mode: d.Mode}
	if !filepath.IsAbs(d.Path) {
		dir := s.accounts.Defaults().Workdir
		if !filepath.IsAbs(dir) {
			var err error
			if _, dir, err = s.workdir(); err != nil {
				return err
			}
		}
		t.Path = filepath.Join(dir, d.Path)
	}
	if t.Path = filepath.Clean(t.Path); strings.HasSuffix(d.Path, "/") || filepath.Base(d.Path) == "." {
		t.Path += "/"
	}
	if d.Owner != "" {
		user, err := s.accounts.Lookup(d.Owner)
		if err != nil {
			return err
		}
		t.Owner = &filecopy.Owner{UID: int(user.UID), GID: int(user.GID)}
	}
	return filecopy.Unpack(bufio.NewReaderSize(r.Body, streamBufferBytes), t)
}

// startedWriter records whether anything has been written.
type startedWriter struct {
	io.Writer
	started bool
}

func (w *startedWriter) Write(p []byte) (int, error) {
	w.started = true
	return w.Writer.Write(p)
}

func pack(w http.ResponseWriter, r *http.Request) {
	var selection hostrpc.Selection
	reply := &startedWriter{Writer: w}
	err := argument(r, &selection)
	if err == nil {
		err = withRootDrive(func(root string) error {
			return packDir(reply, root, filecopy.Options{Sources: selection.Sources, Literal: selection.Literal})
		})
	}
	if err != nil && reply.started {
		panic(http.ErrAbortHandler)
	} else if err != nil {
		rpc.WriteError(w, err)
	}
}

func packDir(w io.Writer, dir string, o filecopy.Options) error {
	tree, err := filecopy.Dir(dir)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(w, streamBufferBytes)
	entries := tar.NewWriter(buffered)
	if err := filecopy.Pack(entries, tree, o); err != nil {
		return err
	}
	return errors.Join(entries.Close(), buffered.Flush())
}

// withRootDrive gives f a path to the root drive's own files, with nothing mounted over them.
func withRootDrive(f func(root string) error) error {
	fd, err := unix.OpenTree(unix.AT_FDCWD, "/", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("open the root drive: %w", err)
	}
	defer unix.Close(fd)
	return f(fmt.Sprint("/proc/self/fd/", fd))
}

func endStep(ctx context.Context) error {
	if os.Getpid() != 1 {
		return errors.New("only a guest's init can end a step")
	}
	for hasOtherProcesses() {
		_ = unix.Kill(-1, unix.SIGKILL) // fails only if they have just gone
		if !await.Sleep(ctx, 10*time.Millisecond) {
			return errors.New("a process that the step left running cannot be killed")
		}
	}
	if err := os.RemoveAll(agentapi.ScriptDir); err != nil {
		return err
	}
	_ = boot.RestoreFiles() // a boot goes on without them too
	return withRootDrive(func(root string) error { return boot.SaveRun("/run", root+"/run") })
}

// readState implements agentapi.ReadState.
func readState(_ context.Context, scope agentapi.StateScope) (map[string]string, error) {
	state := kernelstate.Read(scope.FilesOnly)
	var run unix.Stat_t
	err := unix.Stat("/run", &run)
	state["the size or mode of /run"] = fmt.Sprint(boot.FitsInMemory("/run"), run.Mode, run.Uid, run.Gid)
	return state, err
}

// hasOtherProcesses reports whether any process but the agent runs. Kernel threads and zombies do not count.
func hasOtherProcesses() bool {
	entries, _ := os.ReadDir("/proc") // a step that unmounts it hides its processes
	for _, e := range entries {
		if name := e.Name(); name != "1" && name[0] >= '0' && name[0] <= '9' {
			if _, err := os.Readlink("/proc/" + name + "/exe"); err == nil {
				return true
			}
		}
	}
	return false
}
