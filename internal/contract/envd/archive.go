package envd

import (
	"context"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"time"
)

// Warren's routes for whole trees of files. They act as root, and every path starts at "/". A path
// that ends in "/" or "/." must be a directory, and may be a link to one.
const (
	// PathArchive answers a GET with a tar of "?path=", and unpacks the tar of a PUT into that directory.
	PathArchive = "/archive"
	// PathLstat is a unary method from a PathRequest to a FileStat.
	PathLstat = "/archive.Archive/Lstat"
)

// Query parameters of a PUT to PathArchive. See ExtractOptions.
const (
	QueryOwner     = "owner"
	QueryKeepKinds = "keep_kinds"
)

// FileStat describes a file, or a symbolic link itself.
type FileStat struct {
	Name    string      `json:"name"`
	Size    int64       `json:"size"`
	Mode    fs.FileMode `json:"mode"`
	ModTime time.Time   `json:"mtime"`
	// LinkTarget is the absolute path that a link leads to in the end, whether or not that exists.
	LinkTarget string `json:"linkTarget"`
}

// ExtractOptions say how an archive is unpacked.
type ExtractOptions struct {
	// Owner, as USER or USER:GROUP, replaces the owners that the archive gives.
	Owner string
	// KeepKinds refuses to put a directory in the place of something else, and the reverse.
	KeepKinds bool
}

// Lstat describes a path without following a link at its end. A missing one is NotFound.
func (c Client) Lstat(ctx context.Context, path string) (stat FileStat, err error) {
	err = c.Call(ctx, PathLstat, "", PathRequest{Path: path}, &stat)
	return stat, err
}

// ReadArchive opens a tar of a file or a tree, whose entries begin with the path's last element.
func (c Client) ReadArchive(ctx context.Context, path string) (io.ReadCloser, error) {
	res, err := c.do(ctx, http.MethodGet, PathArchive+"?"+url.Values{"path": {path}}.Encode(), nil, nil)
	if err != nil {
		return nil, err
	}
	return res.Body, nil
}

// Extract unpacks a plain tar into a directory that exists.
func (c Client) Extract(ctx context.Context, dir string, archive io.Reader, opts ExtractOptions) error {
	query := url.Values{"path": {dir}, QueryOwner: {opts.Owner}}
	if opts.KeepKinds {
		query.Set(QueryKeepKinds, "1")
	}
	res, err := c.do(ctx, http.MethodPut, PathArchive+"?"+query.Encode(), http.Header{"Content-Type": {"application/x-tar"}}, archive)
	if err != nil {
		return err
	}
	return res.Body.Close()
}
