package buildcontext

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func write(t *testing.T, dir, name, content string) {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, dir string) (files, hash string) {
	t.Helper()
	c, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	var archive bytes.Buffer
	if hash, err = c.write(t.Context(), &archive); err != nil {
		t.Fatal(err)
	}
	for r := tar.NewReader(&archive); ; {
		h, err := r.Next()
		if err != nil {
			return strings.TrimSpace(files), hash
		} else if h.Typeflag == tar.TypeReg {
			files += " " + h.Name
		}
	}
}

func TestIgnoredFilesAreNeitherSentNorHashed(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"app.py", "secret.env", "lib/a.pyc", "lib/a.py", "cache/big", "cache/keep/me"} {
		write(t, dir, name, "1")
	}
	write(t, dir, IgnoreName, "\uFEFF*.env\r\n# a comment\r\n\r\n**/*.pyc \r\n/cache/\r\n!cache/keep\r\n")
	files, first := read(t, dir)
	if files != ".dockerignore app.py cache/keep/me lib/a.py" {
		t.Errorf("the context holds %s", files)
	}
	write(t, dir, "secret.env", "2")
	if err := os.Chtimes(filepath.Join(dir, "app.py"), time.Time{}, time.Unix(1, 0)); err != nil {
		t.Fatal(err)
	}
	if _, hash := read(t, dir); hash != first {
		t.Error("an ignored file or a time changed the hash")
	}
	write(t, dir, "lib/a.py", "2")
	if _, hash := read(t, dir); hash == first {
		t.Error("a changed file left the hash alone")
	}
}

func TestAnIgnoreFileThatCannotBeReadStopsTheBuild(t *testing.T) {
	for _, content := range []string{"\xff\xfe*\x00.\x00e\x00", "[", "!"} {
		dir := t.TempDir()
		write(t, dir, IgnoreName, content)
		if _, err := Open(dir); err == nil || !strings.Contains(err.Error(), IgnoreName) {
			t.Errorf("%q gives %v", content, err)
		}
	}
}
