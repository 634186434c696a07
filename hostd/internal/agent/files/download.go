package files

import (
	"compress/gzip"
	"io"
	"mime"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/serve"
)

// maxCompressedBytes bounds the files that are compressed for a client that merely accepts it. SDKs
// always do, and a guest compresses far more slowly than it sends.
const maxCompressedBytes = 8 << 20

var compressors = sync.Pool{New: func() any {
	w, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // the level is valid
	return w
}}

func (s *Service) download(w http.ResponseWriter, r *http.Request) {
	if err := s.send(w, r); err != nil {
		serve.Error(w, err)
	}
}

// send writes the requested file. It returns an error only if the reply has not begun.
func (s *Service) send(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	_, path, err := s.resolve(query.Get("username"), query.Get("path"))
	if err != nil {
		return err
	}
	info, err := os.Stat(path) // first, because opening a device can have effects
	if err != nil {
		return lookupError(path, err)
	}
	if err := requireFile(path, info); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return lookupError(path, err)
	}
	defer file.Close()

	header := w.Header()
	header.Set("Content-Type", contentType(path, r.Header.Get("Accept")))
	header.Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": filepath.Base(path)}))
	header.Set("X-Content-Type-Options", "nosniff")
	header.Add("Vary", "Accept-Encoding")
	accepted := r.Header.Get("Accept-Encoding")
	compress := quality(accepted, "gzip") > 0 && r.Header.Get("Range") == "" && r.Header.Get("If-Modified-Since") == "" &&
		(info.Size() > 0 && info.Size() <= maxCompressedBytes || quality(accepted, "identity") == 0)
	switch {
	case compress:
		header.Set("Content-Encoding", "gzip")
		header.Set("Last-Modified", info.ModTime().UTC().Format(http.TimeFormat))
		zw := compressors.Get().(*gzip.Writer)
		defer compressors.Put(zw)
		zw.Reset(w)
		if _, err = io.Copy(zw, file); err == nil {
			err = zw.Close()
		}
	case generated(path):
		_, err = io.Copy(w, file)
	default:
		http.ServeContent(w, r, "", info.ModTime(), file)
	}
	if err != nil {
		panic(http.ErrAbortHandler) // a clean end would pass for the whole file
	}
	return nil
}

// generated reports whether the kernel makes the file up as it is read, so that its size means nothing.
func generated(path string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(path, &fs) == nil && fs.Blocks == 0
}

// contentType looks nothing up for a client that wants only bytes, since the first lookup reads the image's whole table of types.
func contentType(path, accepted string) string {
	const plainBytes = "application/octet-stream"
	if accepted == plainBytes {
		return plainBytes
	}
	if known := mime.TypeByExtension(filepath.Ext(path)); known != "" {
		return known
	}
	return plainBytes
}

// quality returns the weight that an Accept-Encoding header gives to an encoding.
func quality(header, encoding string) float64 {
	weight := 0.0
	if encoding == "identity" {
		weight = 1
	}
	for item := range strings.SplitSeq(strings.ToLower(header), ",") {
		name, param, _ := strings.Cut(item, ";")
		q, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(param), "q="), 64)
		if err != nil {
			q = 1
		}
		switch strings.TrimSpace(name) {
		case encoding:
			return q
		case "*":
			weight = q
		}
	}
	return weight
}
