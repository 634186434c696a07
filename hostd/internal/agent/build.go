package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/boot"
	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/hostd/internal/agent/kernelstate"
	"github.com/warren-vm/warren/hostd/internal/agent/stepmount"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const connectTimeout = 30 * time.Second

func (s *Server) registerBuild() {
	mounts := &stepmount.Set{}
	agentapi.MakeWorkdir.Handle(s.mux, func(context.Context, rpc.Empty) (rpc.Empty, error) { return rpc.Empty{}, s.makeWorkdir() })
	agentapi.AddUser.Handle(s.mux, func(_ context.Context, u agentapi.NewUser) (rpc.Empty, error) { return rpc.Empty{}, s.addUser(u) })
	agentapi.StageMount.Handle(s.mux, func(_ context.Context, files agentapi.StagedFiles) (bool, error) { return mounts.Stage(files) })
	agentapi.MountForStep.Handle(s.mux, func(_ context.Context, wanted []agentapi.StepMount) (_ rpc.Empty, err error) {
		for i := range wanted {
			if wanted[i].Target, err = s.absolute(wanted[i].Target); err != nil {
				return rpc.Empty{}, err
			}
		}
		return rpc.Empty{}, mounts.Mount(wanted)
	})
	agentapi.DropCaches.Handle(s.mux, func(context.Context, rpc.Empty) (rpc.Empty, error) {
		return rpc.Empty{}, withRootDrive(func(root string) error { return stepmount.Tidy(root, true) })
	})
	agentapi.EndStep.Handle(s.mux, func(ctx context.Context, _ rpc.Empty) (rpc.Empty, error) { return rpc.Empty{}, endStep(ctx, mounts) })
	agentapi.ReadState.Handle(s.mux, readState)
	s.mux.HandleFunc("POST "+agentapi.PackPath, servePack)
	s.mux.HandleFunc("POST "+agentapi.UnpackPath, s.serveUnpack)
	s.mux.HandleFunc("GET "+agentapi.ConnectPath, connect)
}

func (s *Server) makeWorkdir() error {
	dir, err := s.absolute("")
	if err != nil {
		return err
	}
	owner, _, err := s.fileOwner(s.accounts.Defaults().User)
	if err != nil {
		return err
	}
	return filecopy.MakeDirs(dir, owner)
}

// connect implements agentapi.ConnectPath.
func connect(w http.ResponseWriter, r *http.Request) {
	server, err := (&net.Dialer{Timeout: connectTimeout}).DialContext(r.Context(), "tcp4", r.URL.Query().Get("address"))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	join(w, server.(*net.TCPConn))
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

// withRootDrive gives f a path to the root drive's own files, with nothing mounted over them.
func withRootDrive(f func(root string) error) error {
	fd, err := unix.OpenTree(unix.AT_FDCWD, "/", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("open the root drive: %w", err)
	}
	defer unix.Close(fd)
	return f(fmt.Sprint("/proc/self/fd/", fd))
}

func endStep(ctx context.Context, mounts *stepmount.Set) error {
	if os.Getpid() != 1 {
		return errors.New("only a guest's init can end a step")
	}
	for hasOtherProcesses() {
		_ = unix.Kill(-1, unix.SIGKILL) // fails only if they have just gone
		if !await.Sleep(ctx, 10*time.Millisecond) {
			return errors.New("a process that the step left running cannot be killed")
		}
	}
	if err := mounts.Unmount(); err != nil {
		return err
	}
	if err := os.RemoveAll(agentapi.ScriptDir); err != nil {
		return err
	}
	_ = boot.RestoreFiles() // a boot goes on without them too
	return withRootDrive(func(root string) error {
		return errors.Join(stepmount.Tidy(root, false), boot.SaveRun("/run", root+"/run"))
	})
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
