package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/treediff"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// minEntropyBytes is what a kernel that has just booted needs before it can reseed.
const minEntropyBytes = 32

func (s *Server) registerControl() {
	agentapi.SetDefaults.Handle(s.mux, func(_ context.Context, defaults agentapi.Defaults) (rpc.Empty, error) {
		s.accounts.SetDefaults(defaults)
		return rpc.Empty{}, nil
	})
	agentapi.Sync.Handle(s.mux, func(context.Context, rpc.Empty) (rpc.Empty, error) {
		s.config.Machine.Sync()
		return rpc.Empty{}, nil
	})
	agentapi.DropCache.Handle(s.mux, func(context.Context, rpc.Empty) (rpc.Empty, error) {
		return rpc.Empty{}, s.config.Machine.DropCache()
	})
	agentapi.MountDrive.Handle(s.mux, func(_ context.Context, m agentapi.Mount) (rpc.Empty, error) {
		return rpc.Empty{}, s.config.Machine.MountDrive(m)
	})
	agentapi.ListFree.Handle(s.mux, func(_ context.Context, req agentapi.FreeRequest) (agentapi.FreeBlocks, error) {
		return s.free.list(req)
	})
	agentapi.NoteDiscarded.Handle(s.mux, func(_ context.Context, d agentapi.Discarded) (rpc.Empty, error) {
		s.free.noteDiscarded(d)
		return rpc.Empty{}, nil
	})
	agentapi.MountVolumes.Handle(s.mux, func(_ context.Context, mounts []hostrpc.Mount) ([]int, error) {
		return s.config.Volumes.Set(mounts)
	})
	agentapi.GetMetrics.Handle(s.mux, func(context.Context, rpc.Empty) (agentapi.Metrics, error) {
		return readMetrics()
	})
	agentapi.GetJournal.Handle(s.mux, func(context.Context, rpc.Empty) ([]hostrpc.Event, error) {
		return s.processes.Events(), nil
	})
	agentapi.GetActivity.Handle(s.mux, s.activity)
	agentapi.CompareDrives.Handle(s.mux, treediff.CompareDrives)
	s.mux.HandleFunc("GET "+agentapi.DialPath, s.dial)
	s.mux.HandleFunc("GET "+envd.PathTunnel, s.dial)
	s.registerBuild()
}

func (s *Server) setClock(now time.Time) error {
	if now.Unix() <= 0 {
		return rpc.Errorf(rpc.Invalid, "the call gives no time")
	}
	if err := s.config.Machine.SetClock(now); err != nil {
		return fmt.Errorf("set the guest's clock: %w", err)
	}
	return nil
}

// setIdentity applies a greeting, and resets every connection but the one that carried it.
func (s *Server) setIdentity(identity agentapi.Identity, over *conn) error {
	if identity.SandboxID == "" && len(identity.Entropy) == 0 {
		return s.setClock(identity.Now)
	}
	if len(identity.Entropy) < minEntropyBytes {
		return fmt.Errorf("an identity needs at least %d bytes of entropy", minEntropyBytes)
	}
	if err := s.setClock(identity.Now); err != nil {
		return err
	}
	if err := s.config.Machine.Reseed(identity.Entropy); err != nil {
		return fmt.Errorf("reseed the guest's random generator: %w", err)
	}
	s.accounts.SetDefaults(identity.Defaults)
	s.processes.Journal.Claim(identity.SandboxID)
	s.listener.resetAllBut(over)

	// Last, so that a program that sees the file change can already draw fresh random bytes. Only root
	// in the guest can make this fail, and that must not make a paused sandbox impossible to resume.
	path := filepath.Join(s.config.RunDir, "identity")
	if err := publishIdentity(path, identity); err != nil {
		_ = os.Remove(path) // better no identity than the parent's
		s.config.Logger.Warn("cannot write the identity file", "path", path, "error", err)
	}
	return nil
}

// publishIdentity replaces the file in one step. It is on the path of every start, so it rewrites a
// spare file and swaps the two, which costs the kernel much less than making and deleting one.
func publishIdentity(path string, identity agentapi.Identity) error {
	// hostd's IDs need no escaping.
	text := []byte(`{"sandbox_id":"` + identity.SandboxID + `","epoch":` + strconv.FormatUint(identity.Epoch, 10) + "}\n")
	spare := filepath.Join(filepath.Dir(path), ".identity")
	if err := rewrite(spare, text); err != nil {
		return err
	}
	if unix.Renameat2(unix.AT_FDCWD, spare, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	return errors.Join(unix.Rename(spare, path), rewrite(spare, text))
}

// rewrite overwrites a short file in place. O_TRUNC would free the file's page, and the write would allocate another.
func rewrite(path string, text []byte) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC|unix.O_NONBLOCK, 0o644)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, err := unix.Write(fd, text); err != nil { // less than a page, so all or nothing
		return err
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || st.Size == int64(len(text)) {
		return err
	}
	return unix.Ftruncate(fd, int64(len(text)))
}
