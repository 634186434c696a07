package files

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"mime"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/hostd/internal/agent/serve"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	// stagedBytes of an upload are received in memory before its file is touched.
	stagedBytes     = 1 << 20
	maxUploadParts  = 100_000
	copyBufferBytes = 128 << 10
)

func (s *Service) upload(w http.ResponseWriter, r *http.Request) {
	uploads, err := s.receive(r)
	if err != nil {
		// SDKs read the reply only once they have sent everything. Closing earlier would show them a
		// reset in place of the error.
		_, _ = io.Copy(io.Discard, r.Body)
		serve.Error(w, err)
		return
	}
	serve.JSON(w, http.StatusOK, uploads)
}

// destination stores the files of one request.
type destination struct {
	accounts *account.Directory
	user     account.User
	metadata map[string]string
}

func (s *Service) receive(r *http.Request) (_ []envd.Upload, err error) {
	query := r.URL.Query()
	d := destination{accounts: s.accounts}
	if d.user, err = s.accounts.Lookup(query.Get("username")); err != nil {
		return nil, err
	}
	if d.metadata, err = parseMetadata(r.Header); err != nil {
		return nil, err
	}
	body := io.Reader(r.Body)
	switch encoding := strings.ToLower(r.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return nil, unreadable(err)
		}
	default:
		return nil, envd.Errorf(envd.InvalidArgument, "the Content-Encoding %q is not supported: use gzip or none", encoding)
	}
	mediaType, params, _ := mime.ParseMediaType(r.Header.Get("Content-Type")) // a bad one is refused below
	switch mediaType {
	case "multipart/form-data":
		return d.storeParts(multipart.NewReader(body, params["boundary"]), query.Get("path"))
	case "application/octet-stream":
		upload, err := d.store(query.Get("path"), body)
		return []envd.Upload{upload}, err
	default:
		return nil, envd.Errorf(envd.InvalidArgument, "the Content-Type %q is not supported: use multipart/form-data or application/octet-stream", mediaType)
	}
}

func (d destination) storeParts(parts *multipart.Reader, queryPath string) ([]envd.Upload, error) {
	uploads := []envd.Upload{}
	for {
		part, err := parts.NextPart()
		if err == io.EOF { //nolint:errorlint // a body that was cut gives a wrapped io.EOF
			return uploads, nil
		}
		if err != nil {
			return nil, unreadable(err)
		}
		if part.FormName() != "file" {
			continue
		}
		path := queryPath
		switch {
		case len(uploads) == maxUploadParts:
			return nil, envd.Errorf(envd.InvalidArgument, "an upload may have at most %d files", maxUploadParts)
		case path != "" && len(uploads) > 0:
			return nil, envd.Errorf(envd.InvalidArgument, "cannot upload several files to the one path '%s'; only the first was written", path)
		case path == "":
			// Part.FileName would drop the directories. FormName has already parsed this header.
			_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
			path = params["filename"]
		}
		upload, err := d.store(path, part)
		if err != nil {
			return nil, err
		}
		uploads = append(uploads, upload)
	}
}

// store writes in place, as a shell's ">" does, so links, the mode and watchers carry over.
func (d destination) store(path string, content io.Reader) (envd.Upload, error) {
	if path == "" {
		return envd.Upload{}, envd.Errorf(envd.InvalidArgument, "the upload names no path")
	}
	path, err := d.accounts.Resolve(d.user, path)
	if err != nil {
		return envd.Upload{}, err
	}
	content = requestReader{content}
	var staged bytes.Buffer
	if _, err := staged.ReadFrom(io.LimitReader(content, stagedBytes)); err != nil {
		return envd.Upload{}, err
	}
	more := staged.Len() == stagedBytes
	if more && hasData(path) {
		whole, err := spoolFor(path, &staged, content)
		if err != nil {
			return envd.Upload{}, err
		}
		defer whole.Close()
		content = whole
	}
	file, err := d.create(path)
	if err != nil {
		return envd.Upload{}, err
	}
	if _, err = staged.WriteTo(file); err == nil && more {
		_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, make([]byte, copyBufferBytes))
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return envd.Upload{}, err
	}
	upload := envd.Upload{Name: filepath.Base(path), Path: path, Type: "file", Metadata: d.metadata}
	return upload, replaceMetadata(path, d.metadata)
}

func (d destination) create(path string) (*os.File, error) {
	old, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = d.user.MakeDirs(filepath.Dir(path))
	case err == nil:
		err = requireFile(path, old)
	}
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|syscall.O_NONBLOCK, 0o644)
	if err != nil {
		return nil, err
	}
	if old != nil {
		if stat, ok := old.Sys().(*syscall.Stat_t); ok && stat.Uid == d.user.UID && stat.Gid == d.user.GID {
			return file, nil
		}
	}
	if err := file.Chown(int(d.user.UID), int(d.user.GID)); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

func requireFile(path string, info fs.FileInfo) error {
	switch {
	case info.IsDir():
		return envd.Errorf(envd.InvalidArgument, "path '%s' is a directory", path)
	case !info.Mode().IsRegular():
		return envd.Errorf(envd.InvalidArgument, "path '%s' is a device, pipe or socket, not a file", path)
	}
	return nil
}

// requestReader marks read errors as the caller's fault, to tell them from those of the disk.
type requestReader struct{ io.Reader }

func (r requestReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // only the bare io.EOF is a clean end
		err = unreadable(err)
	}
	return n, err
}

func unreadable(err error) error {
	return envd.Errorf(envd.InvalidArgument, "read the upload: %v", err)
}
