package imagetest

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"
)

// Memory is a read-only registry, for tests that need one to misbehave. The zero value is empty.
type Memory struct {
	mu      sync.Mutex
	objects map[string]Document // by path
}

// Put serves a document under repository:tag, and under its digest.
func (m *Memory) Put(name string, d Document) {
	repository, tag, _ := strings.Cut(name, ":")
	for _, c := range d.Children {
		m.Put(repository+":"+c.Digest(), c)
	}
	for _, blob := range d.Blobs {
		m.Set(repository+"/blobs/"+Digest(blob), Document{MediaType: "application/octet-stream", Data: blob})
	}
	for _, f := range d.fillers {
		m.Set(repository+"/blobs/"+f.digest, Document{fillers: []*filler{f}})
	}
	m.Set(repository+"/manifests/"+tag, d)
	m.Set(repository+"/manifests/"+d.Digest(), d)
}

// Set serves anything at a path below /v2/. A document without data removes it.
func (m *Memory) Set(path string, d Document) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.objects == nil {
		m.objects = map[string]Document{}
	}
	m.objects["/v2/"+path] = d
}

func (m *Memory) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	d := m.objects[r.URL.Path]
	m.mu.Unlock()
	switch {
	case d.Data != nil:
		w.Header().Set("Content-Type", d.MediaType)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(d.Data))
	case d.fillers != nil:
		if w.Header().Set("Content-Length", fmt.Sprint(d.fillers[0].tarBytes)); r.Method == http.MethodGet {
			_ = d.fillers[0].write(w, io.Discard) // fails only if the client has gone
		}
	case r.URL.Path != "/v2/":
		http.NotFound(w, r)
	}
}

// Push uploads a document as repository:tag to a real registry. A login goes in the base URL.
func Push(base, name string, d Document) error {
	repository, tag, _ := strings.Cut(name, ":")
	for _, c := range d.Children {
		if err := Push(base, repository+":"+c.Digest(), c); err != nil {
			return err
		}
	}
	prefix := base + "/v2/" + repository
	for _, blob := range d.Blobs {
		if _, err := send(http.MethodHead, prefix+"/blobs/"+Digest(blob), "", nil); err == nil {
			continue
		}
		res, err := send(http.MethodPost, prefix+"/blobs/uploads/", "", nil)
		if err != nil {
			return err
		}
		_, upload, _ := strings.Cut(res.Get("Location"), "/blobs/")
		if _, err := send(http.MethodPut, prefix+"/blobs/"+upload+"&digest="+Digest(blob), "application/octet-stream", blob); err != nil {
			return err
		}
	}
	_, err := send(http.MethodPut, prefix+"/manifests/"+tag, d.MediaType, d.Data)
	return err
}

func send(method, url, mediaType string, body []byte) (http.Header, error) {
	req, err := http.NewRequest(method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", mediaType)
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	if reply, _ := io.ReadAll(res.Body); res.StatusCode/100 != 2 {
		return nil, fmt.Errorf("%s %s: %s: %s", method, req.URL.Path, res.Status, reply)
	}
	return res.Header, nil
}
