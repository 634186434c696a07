package agent

import (
	"archive/tar"
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file serves the two ends of a build's copy.

const streamBufferBytes = 256 << 10

func argument(r *http.Request, into any) error {
	return json.Unmarshal([]byte(r.URL.Query().Get(agentapi.ArgumentParameter)), into)
}

// absolute makes a step's path absolute and clean. A relative one starts at the working directory.
func (s *Server) absolute(name string) (string, error) {
	if filepath.IsAbs(name) {
		return filepath.Clean(name), nil
	}
	dir := s.accounts.Defaults().Workdir
	if !filepath.IsAbs(dir) { // only then must the user exist
		user, err := s.accounts.Lookup("")
		if err != nil {
			return "", err
		}
		if dir, err = s.accounts.Resolve(user, ""); err != nil {
			return "", err
		}
	}
	return filepath.Join(dir, name), nil
}

// fileOwner reads an owner as BuildKit does for --chown and WORKDIR. A number without a group is also the group, and a name
// that the guest does not know stands for root, which a note then says.
func (s *Server) fileOwner(spec string) (owner *filecopy.Owner, notes []string, _ error) {
	if spec == "" {
		return nil, nil, nil
	}
	lookup := func(spec string) (filecopy.Owner, error) {
		user, err := s.accounts.Lookup(spec)
		if errors.Is(err, envd.Unauthenticated) {
			notes = append(notes, fmt.Sprintf("The image has no user or group %.100q, so root takes its place, as in Docker.", strings.TrimPrefix(spec, "0:")))
			return filecopy.Owner{}, nil
		}
		return filecopy.Owner{UID: int(user.UID), GID: int(user.GID)}, err
	}
	name, group, _ := strings.Cut(spec, ":")
	var user, named filecopy.Owner
	var userErr, groupErr error
	if id, err := strconv.ParseUint(name, 10, 32); err == nil {
		user = filecopy.Owner{UID: int(id), GID: int(id)}
	} else if name != "" && name != "root" {
		user, userErr = lookup(name)
	}
	if group != "" {
		named, groupErr = lookup("0:" + group)
		user.GID = named.GID
	}
	return &user, notes, errors.Join(userErr, groupErr)
}

// serveUnpack implements agentapi.UnpackPath.
func (s *Server) serveUnpack(w http.ResponseWriter, r *http.Request) {
	notes, err := s.unpack(r)
	// Drain the body first. Closing with unread data resets the connection, and the caller would lose the error.
	if _, _ = io.Copy(io.Discard, r.Body); err != nil {
		rpc.WriteError(w, err)
		return
	}
	for _, note := range notes {
		fmt.Fprintln(w, note)
	}
}

func (s *Server) unpack(r *http.Request) (notes []string, err error) {
	var d agentapi.Destination
	if err := argument(r, &d); err != nil {
		return nil, err
	}
	t := filecopy.Target{Mode: d.Mode, ModeChange: d.ModeChange, Rules: hostrpc.CopyRules(d.Rules)}
	if t.Path, err = s.absolute(d.Path); err != nil {
		return nil, err
	}
	if strings.HasSuffix(d.Path, "/") || filepath.Base(d.Path) == "." {
		t.Path += "/"
	}
	if t.Rules != hostrpc.PlainRules {
		if t.Owner, notes, err = s.fileOwner(d.Owner); err != nil {
			return nil, err
		}
	} else if d.Owner != "" {
		user, err := s.accounts.Lookup(d.Owner)
		if err != nil {
			return nil, err
		}
		t.Owner = &filecopy.Owner{UID: int(user.UID), GID: int(user.GID)}
	}
	return notes, filecopy.Unpack(bufio.NewReaderSize(r.Body, streamBufferBytes), t)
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

// servePack implements agentapi.PackPath.
func servePack(w http.ResponseWriter, r *http.Request) {
	var selection hostrpc.Selection
	reply := &startedWriter{Writer: w}
	err := argument(r, &selection)
	if err == nil {
		err = withRootDrive(func(root string) error { return packDir(reply, root, filecopy.Select(selection)) })
	}
	if err != nil && reply.started {
		panic(http.ErrAbortHandler)
	} else if err != nil {
		rpc.WriteError(w, err)
	}
}

func packDir(w io.Writer, dir string, o filecopy.Options) error {
	tree, err := newStageTree(dir)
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
