package bench

import (
	"encoding/xml"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// objectServer speaks the part of S3 that Warren's store uses, for one bucket. It counts what it
// sends, and can be made slow. It checks no signature, so it belongs in an isolated namespace.
type objectServer struct {
	// dir holds each object under its escaped key, and uploads that have not finished.
	dir string

	delay               atomic.Int64 // a time.Duration
	sentBytes, requests atomic.Int64

	// Objects that are stored while hiding is set are in no listing, so no collection deletes them.
	hiding atomic.Bool
	hidden sync.Map
}

const uploadPrefix = ".upload"

func (s *objectServer) ServeHTTP(plain http.ResponseWriter, r *http.Request) {
	s.requests.Add(1)
	time.Sleep(time.Duration(s.delay.Load()))
	w := countingWriter{plain, &s.sentBytes}
	_, key, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	path := filepath.Join(s.dir, url.PathEscape(key))
	var err error
	switch {
	case key == "":
		err = s.list(w, r.URL.Query().Get("prefix"))
	case r.Method == http.MethodPut:
		if s.hiding.Load() {
			s.hidden.Store(key, true)
		}
		err = s.put(path, r)
	case r.Method == http.MethodDelete:
		err = os.Remove(path)
	default:
		var f *os.File
		if f, err = os.Open(path); err == nil {
			defer f.Close()
			w.Header().Set("Content-Type", "application/octet-stream")
			http.ServeContent(w, r, "", time.Time{}, f)
		}
	}
	switch {
	case errors.Is(err, os.ErrNotExist):
		http.Error(w, "<Error><Code>NoSuchKey</Code></Error>", http.StatusNotFound)
	case errors.Is(err, os.ErrExist):
		http.Error(w, "<Error><Code>PreconditionFailed</Code></Error>", http.StatusPreconditionFailed)
	case err != nil:
		http.Error(w, "<Error><Code>InternalError</Code></Error>", http.StatusInternalServerError)
	}
}

func (s *objectServer) put(path string, r *http.Request) error {
	f, err := os.CreateTemp(s.dir, uploadPrefix)
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = io.Copy(f, r.Body)
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	if r.Header.Get("If-None-Match") == "*" {
		return os.Link(f.Name(), path)
	}
	return os.Rename(f.Name(), path)
}

// list gives one page, with the objects directly below the prefix.
func (s *objectServer) list(w io.Writer, prefix string) error {
	type object struct {
		Key  string
		Size int64
	}
	var result struct {
		XMLName  xml.Name `xml:"ListBucketResult"`
		Contents []object
	}
	entries, err := os.ReadDir(s.dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		key, _ := url.PathUnescape(e.Name())
		if _, hidden := s.hidden.Load(key); hidden {
			continue
		}
		rest, below := strings.CutPrefix(key, prefix)
		if info, err := e.Info(); err == nil && below && !strings.Contains(rest, "/") && !strings.HasPrefix(key, uploadPrefix) {
			result.Contents = append(result.Contents, object{key, info.Size()})
		}
	}
	return xml.NewEncoder(w).Encode(result)
}

type countingWriter struct {
	http.ResponseWriter
	n *atomic.Int64
}

func (w countingWriter) Write(p []byte) (int, error) {
	w.n.Add(int64(len(p)))
	return w.ResponseWriter.Write(p)
}

// ReadFrom lets the kernel send a file, so that the server takes little CPU from what is measured.
// It counts the bytes first, since their reader may be done before this is.
func (w countingWriter) ReadFrom(r io.Reader) (int64, error) {
	var expected int64
	if part, ok := r.(*io.LimitedReader); ok {
		expected = part.N
	}
	w.n.Add(expected)
	n, err := io.Copy(w.ResponseWriter, r)
	w.n.Add(n - expected)
	return n, err
}
