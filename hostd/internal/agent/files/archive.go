package files

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// archiveBufferBytes gathers the small pieces of an archive, since each system call is costly in a guest.
const archiveBufferBytes = 128 << 10

// archivePath makes a path absolute and clean, but keeps the "/" or "/." at its end, which asks for
// a directory or for its contents.
func archivePath(given string) string {
	clean := path.Join("/", given)
	switch {
	case given == "." || strings.HasSuffix(given, "/."):
		return strings.TrimSuffix(clean, "/") + "/."
	case strings.HasSuffix(given, "/") && clean != "/":
		return clean + "/"
	}
	return clean
}

func lstat(_ context.Context, _ serve.Call, req envd.PathRequest) (envd.FileStat, error) {
	name := archivePath(req.Path)
	info, err := os.Lstat(name)
	if err != nil {
		return envd.FileStat{}, lookupError(name, err)
	}
	stat := envd.FileStat{Name: path.Base(name), Size: info.Size(), Mode: info.Mode(), ModTime: info.ModTime()}
	if info.Mode().Type() == os.ModeSymlink {
		stat.LinkTarget, err = filecopy.LinkTarget(name)
	}
	return stat, err
}

func (s *Service) sendArchive(w http.ResponseWriter, r *http.Request) {
	source := archivePath(r.URL.Query().Get("path"))
	if _, err := os.Lstat(source); err != nil {
		serve.Error(w, lookupError(source, err))
		return
	}
	w.Header().Set("Content-Type", "application/x-tar")
	buffered := bufio.NewWriterSize(w, archiveBufferBytes)
	if filecopy.Archive(buffered, source, strings.TrimSuffix(path.Base(source), "/")) != nil || buffered.Flush() != nil {
		panic(http.ErrAbortHandler) // a clean end would pass for the whole tree
	}
}

func (s *Service) extractArchive(w http.ResponseWriter, r *http.Request) {
	err := s.extract(r)
	// A sender that is cut off sees a broken connection, and not the error.
	_, _ = io.Copy(io.Discard, r.Body)
	switch {
	case errors.Is(err, filecopy.ErrBadArchive):
		serve.Refuse(w, http.StatusBadRequest, err.Error())
	case err != nil:
		serve.Error(w, err)
	default:
		w.WriteHeader(http.StatusNoContent)
	}
}

func (s *Service) extract(r *http.Request) error {
	query := r.URL.Query()
	dir := archivePath(query.Get("path"))
	if err := requireDir(dir); err != nil {
		return err
	}
	var owner *filecopy.Owner
	if name := query.Get(envd.QueryOwner); name != "" {
		user, err := s.accounts.Lookup(name)
		if err != nil {
			return err
		}
		owner = &filecopy.Owner{UID: int(user.UID), GID: int(user.GID)}
	}
	return filecopy.Extract(bufio.NewReaderSize(r.Body, archiveBufferBytes), dir, owner, query.Has(envd.QueryKeepKinds))
}
