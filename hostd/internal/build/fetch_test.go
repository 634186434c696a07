package build

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestADownloadBecomesAnUploadOnlyIfItIsWhole(t *testing.T) {
	content, modified := strings.Repeat("x", 5000), time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/moved":
			http.Redirect(w, r, "/file", http.StatusFound)
		case "/cut":
			w.Header().Set("Content-Length", "9000")
			fmt.Fprint(w, content)
		case "/file":
			if r.Header.Get("Authorization") != "Bearer token" {
				w.WriteHeader(http.StatusUnauthorized)
			}
			w.Header().Set("Last-Modified", modified.Format(http.TimeFormat))
			fmt.Fprint(w, content) // too long to be given a length
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	sum, name := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(content))), strings.Repeat("é", 100)
	for _, c := range []struct{ path, checksum, failure string }{
		{"/file", sum, ""}, {"/moved", "", ""}, {"/file", "sha256:00", "has the checksum " + sum}, {"/absent", "", "404"}, {"/cut", "", "broke off"},
	} {
		file, err := os.CreateTemp(t.TempDir(), "")
		ensure.NoError(t, err)
		t.Cleanup(func() { file.Close() })
		fetch := hostrpc.Fetch{URL: server.URL + c.path, Name: name, Checksum: c.checksum, Authorization: "Bearer token"}
		size, err := download(t.Context(), server.Client(), fetch, spoolWriter{file, func(int) error { return nil }}, func(string) {})
		if c.failure != "" {
			if !strings.Contains(fmt.Sprint(err), c.failure) {
				t.Errorf("%s gives %v, want %q", c.path, err, c.failure)
			}
			continue
		}
		ensure.NoError(t, err)
		ensure.NoError(t, file.Truncate(size))
		files, err := readIndex(io.NewSectionReader(file, 0, size))
		ensure.NoError(t, err)
		e, err := files.Stat("/" + name)
		ensure.NoError(t, err)
		r, _ := files.Open("/" + name) // it cannot fail
		if got, _ := io.ReadAll(r); string(got) != content || e.Header.Mode != 0o600 || !e.Header.ModTime.Equal(modified) {
			t.Errorf("%s gives %d bytes, and %+v", c.path, len(got), e.Header)
		}
	}
}
