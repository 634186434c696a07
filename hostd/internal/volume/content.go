package volume

import (
	"bufio"
	"cmp"
	"encoding/json"
	"io"
	"math"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Limits of the content API.
const (
	maxPathBytes  = 4095
	maxDepth      = 64
	maxPatchBytes = 4 << 10
	maxDrainBytes = 16 << 20
)

var errCutUpload = rpc.Errorf(rpc.Invalid, "the upload ended before its last byte, and changed nothing")

// entry is E2B's description of a file.
type entry struct {
	Name   string    `json:"name"`
	Type   string    `json:"type"`
	Path   string    `json:"path"`
	Size   int64     `json:"size"`
	Mode   uint32    `json:"mode"`
	UID    uint32    `json:"uid"`
	GID    uint32    `json:"gid"`
	Atime  time.Time `json:"atime"`
	Mtime  time.Time `json:"mtime"`
	Ctime  time.Time `json:"ctime"`
	Target string    `json:"target,omitempty"`
}

var typeNames = map[uint32]string{syscall.S_IFREG: "file", syscall.S_IFDIR: "directory", syscall.S_IFLNK: "symlink"}

func writeEntry(w io.Writer, p string, n node) error {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	return enc.Encode(entry{
		Name: path.Base(p), Type: cmp.Or(typeNames[n.Mode&syscall.S_IFMT], "unknown"), Path: p, Size: n.Size,
		Mode: n.Mode & permissions, UID: n.UID, GID: n.GID, Target: n.target,
		Atime: time.Unix(0, n.Atime).UTC(), Mtime: time.Unix(0, n.Mtime).UTC(), Ctime: time.Unix(0, n.Ctime).UTC(),
	})
}

// query holds the parameters of any route.
type query struct {
	metadata
	path  string
	force bool
	depth int
}

func parseQuery(raw string) (q query, _ error) {
	values, err := url.ParseQuery(raw)
	if err != nil {
		return q, rpc.Errorf(rpc.Invalid, "the query is malformed: %v", err)
	}
	given := values.Get("path")
	if given == "" || len(given) > maxPathBytes || strings.Contains(given, "\x00") {
		return q, rpc.Errorf(rpc.Invalid, "path must be 1 to %d bytes, without a NUL", maxPathBytes)
	}
	q.path = path.Clean("/" + given)
	if q.force, err = strconv.ParseBool(cmp.Or(values.Get("force"), "false")); err != nil {
		return q, rpc.Errorf(rpc.Invalid, "force must be true or false")
	}
	if q.depth, err = strconv.Atoi(cmp.Or(values.Get("depth"), "1")); err != nil || q.depth < 1 || q.depth > maxDepth {
		return q, rpc.Errorf(rpc.Invalid, "depth must be from 1 to %d", maxDepth)
	}
	for name, into := range map[string]**uint32{"uid": &q.UID, "gid": &q.GID, "mode": &q.Mode} {
		if values.Has(name) {
			n, err := strconv.ParseUint(values.Get(name), 10, 32)
			if err != nil {
				return q, rpc.Errorf(rpc.Invalid, "%s is %.40q, and must be a decimal number of 32 bits", name, values.Get(name))
			}
			*into = new(uint32(n))
		}
	}
	return q, q.check()
}

func (m metadata) check() error {
	if m.Mode != nil && *m.Mode > permissions {
		return rpc.Errorf(rpc.Invalid, "mode is %#o, and can be at most %#o", *m.Mode, permissions)
	}
	if m.UID != nil && *m.UID == math.MaxUint32 || m.GID != nil && *m.GID == math.MaxUint32 {
		return rpc.Errorf(rpc.Invalid, "%d is not a valid uid or gid", uint32(math.MaxUint32))
	}
	return nil
}

// explain turns an errno into an error of the content API.
func explain(p string, err error) error {
	errno, ok := refusal(err)
	if !ok {
		return err
	}
	switch errno {
	case syscall.ENOENT:
		return rpc.Errorf(rpc.NotFound, "%.300q or its directory does not exist", p)
	case syscall.ENOTDIR:
		return rpc.Errorf(rpc.NotFound, "%.300q does not exist: a part of it is not a directory", p)
	case syscall.EEXIST:
		return rpc.Errorf(rpc.Conflict, "%.300q, or a file in place of its directory, exists already", p)
	case syscall.EISDIR:
		return rpc.Errorf(rpc.Conflict, "%.300q is a directory", p)
	case syscall.ENOSPC, syscall.ESTALE: // an upload that is purged has made room for another writer
		return rpc.Errorf(rpc.Conflict, "there is no room for %.300q: the volume is at its limit of bytes or entries, or its host's disk is full", p)
	case syscall.EROFS:
		return rpc.Errorf(rpc.Conflict, "%.300q cannot be changed: the volume is read-only until an admin confirms that this cluster, and not another, is the store's", p)
	case errLeaves:
		return rpc.Errorf(rpc.Invalid, "%.300q goes through a symbolic link that leaves the volume", p)
	default:
		return rpc.Errorf(rpc.Invalid, "%.300q: %v", p, errno)
	}
}

// contentCall is one request of the content API.
type contentCall struct {
	paths
	query
	w http.ResponseWriter
	r *http.Request
}

func (s *Server) registerContent(mux *http.ServeMux) {
	handle := func(method, kind string, serve func(contentCall) error) {
		mux.HandleFunc(method+" "+hostrpc.VolumeContentPath+"{id}/"+kind, func(w http.ResponseWriter, r *http.Request) {
			q, err := parseQuery(r.URL.RawQuery)
			c := contentCall{query: q, w: w, r: r}
			if err == nil {
				c.volume, err = s.awaitVolume(r.Context(), r.PathValue("id"))
			}
			if err == nil && method == http.MethodGet {
				err = c.admit(r.Context())
			} else if err == nil {
				err = explain(c.path, c.admitChange(r.Context()))
			}
			if err == nil {
				err = explain(c.path, serve(c))
			}
			if err != nil {
				// Drain the body, since a client that is cut off while it sends may never read the error.
				_, _ = io.CopyN(io.Discard, r.Body, maxDrainBytes)
				rpc.WriteError(w, err)
			}
		})
	}
	handle(http.MethodGet, "file", contentCall.getFile)
	handle(http.MethodPut, "file", contentCall.putFile)
	handle(http.MethodGet, "dir", contentCall.getDir)
	handle(http.MethodPost, "dir", contentCall.postDir)
	handle(http.MethodGet, "path", contentCall.getPath)
	handle(http.MethodPatch, "path", contentCall.patchPath)
	handle(http.MethodDelete, "path", contentCall.deletePath)
}

// reply sends a file's description. After a change it first waits until that is in the store.
func (c contentCall) reply(status int, n node, err error) error {
	if err == nil && c.r.Method != http.MethodGet {
		err = c.sync(c.r.Context())
	}
	if err == nil {
		c.w.Header().Set("Content-Type", "application/json")
		c.w.WriteHeader(status)
		_ = writeEntry(c.w, c.path, n) // fails only if the caller has gone
	}
	return err
}

func (c contentCall) getFile() error {
	f, err := c.openFile(c.r.Context(), c.path)
	if err == nil && f.Size() > 0 && c.r.Header.Get("Range") == "" {
		_, err = f.ReadAt(make([]byte, 1), 0) // a later failure can only cut the reply short
	}
	if err != nil {
		return err
	}
	c.w.Header().Set("Content-Type", "application/octet-stream")
	if f.Size() > 0 {
		http.ServeContent(c.w, c.r, "", time.Time{}, f)
	}
	return nil
}

func (c contentCall) putFile() error {
	err := c.view(func(*index) error {
		if c.r.ContentLength > c.maxBytes {
			return syscall.ENOSPC
		}
		return nil
	})
	if err != nil {
		return err
	}
	n, err := c.upload(c.r.Context(), c.path, c.metadata, c.force, c.r.Body)
	return c.reply(http.StatusCreated, n, err)
}

func (c contentCall) getDir() error {
	dir, err := c.stat(c.path, true)
	if err != nil {
		return err
	} else if !dir.Is(syscall.S_IFDIR) {
		return rpc.Errorf(rpc.Invalid, "%.300q is not a directory", c.path)
	}
	c.w.Header().Set("Content-Type", "application/json")
	out, separator := bufio.NewWriter(c.w), ""
	_, _ = out.WriteString("[") // a bufio.Writer keeps its first error
	err = c.walk(dir.Node, c.path, c.depth, func(p string, n node) error {
		_, _ = out.WriteString(separator)
		separator = ","
		return writeEntry(out, p, n)
	})
	if err != nil {
		panic(http.ErrAbortHandler) // a part of a listing must not pass for the whole
	}
	_, _ = out.WriteString("]\n")
	_ = out.Flush() // fails only if the caller has gone
	return nil
}

func (c contentCall) postDir() error {
	n, err := c.edit(len(split(c.path)), func(x *index) (node, error) { return x.makeDir(c.path, c.metadata, c.force) })
	return c.reply(http.StatusCreated, n, err)
}

func (c contentCall) getPath() error {
	n, err := c.stat(c.path, false)
	return c.reply(http.StatusOK, n, err)
}

func (c contentCall) patchPath() error {
	var m metadata
	dec := json.NewDecoder(io.LimitReader(c.r.Body, maxPatchBytes))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&m); err != nil {
		return rpc.Errorf(rpc.Invalid, "the body must be a JSON object with uid, gid or mode: %.200v", err)
	} else if err := m.check(); err != nil {
		return err
	}
	n, err := c.edit(0, func(x *index) (node, error) {
		n, err := x.resolve(c.path, false)
		if err != nil {
			return n, err
		}
		return x.setAttr(m.over(n.Attr))
	})
	return c.reply(http.StatusOK, n, err)
}

func (c contentCall) deletePath() error {
	if c.path == "/" {
		return rpc.Errorf(rpc.Invalid, "a volume's top directory cannot be removed")
	}
	err := c.removeAll(c.path)
	if err == nil {
		err = c.sync(c.r.Context())
	}
	if err == nil {
		c.w.WriteHeader(http.StatusNoContent)
	}
	return err
}
