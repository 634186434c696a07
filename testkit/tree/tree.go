// Package tree lists a file tree with all its content and metadata, for comparing two.
package tree

import (
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// List returns a line for each file below root, except for those at or below the relative paths in skip.
func List(root string, skip ...string) ([]string, error) {
	var lines []string
	firstName, buffer := map[uint64]string{}, make([]byte, 64<<10)
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		name, _ := filepath.Rel(root, path)
		switch skipped := slices.Contains(skip, name); {
		case err != nil || name == ".":
			return err
		case skipped && entry.IsDir():
			return fs.SkipDir
		case skipped:
			return nil
		}
		var s unix.Stat_t
		if err := unix.Lstat(path, &s); err != nil {
			return err
		}
		if firstName[s.Ino] == "" {
			firstName[s.Ino] = name
		}
		content, err := describe(path, entry, s)
		if err != nil {
			return err
		}
		attributes, err := xattrs(path, buffer)
		lines = append(lines, fmt.Sprintf("%q mode=%o owner=%d:%d time=%d.%09d inode=%q %s %q",
			name, s.Mode, s.Uid, s.Gid, s.Mtim.Sec, s.Mtim.Nsec, firstName[s.Ino], content, attributes))
		return err
	})
	return lines, err
}

func describe(path string, entry fs.DirEntry, s unix.Stat_t) (string, error) {
	switch entry.Type() {
	case fs.ModeDir:
		return "directory", nil
	case fs.ModeSymlink:
		target, err := os.Readlink(path)
		return fmt.Sprintf("links=%d target=%q", s.Nlink, target), err
	case 0:
		f, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer f.Close()
		hash := sha256.New()
		_, err = io.Copy(hash, f)
		return fmt.Sprintf("links=%d size=%d sha256=%x", s.Nlink, s.Size, hash.Sum(nil)), err
	}
	return fmt.Sprintf("links=%d device=%x", s.Nlink, s.Rdev), nil
}

func xattrs(path string, buffer []byte) ([]string, error) {
	n, err := unix.Llistxattr(path, buffer)
	if err != nil {
		return nil, err
	}
	all := strings.FieldsFunc(string(buffer[:n]), func(r rune) bool { return r == 0 })
	for i, name := range all {
		if n, err = unix.Lgetxattr(path, name, buffer); err != nil {
			return nil, err
		}
		all[i] += "=" + string(buffer[:n])
	}
	slices.Sort(all)
	return all, nil
}

var directoryLine = regexp.MustCompile(`^(".*") (mode=4\d{4} owner=\S+) time=(\d+)\.\d+`)

// withoutClockTimes blanks, in both lists, the time of each directory to which want gives the last
// hour. umoci leaves the present in directories that a layer implies or that a whiteout reaches into.
func withoutClockTimes(got, want []string) (_, _ []string) {
	present := map[string]bool{}
	for _, line := range want {
		if m := directoryLine.FindStringSubmatch(line); m != nil {
			seconds, _ := strconv.ParseInt(m[3], 10, 64)
			present[m[1]] = time.Since(time.Unix(seconds, 0)).Abs() < time.Hour
		}
	}
	blank := func(lines []string) []string {
		lines = slices.Clone(lines)
		for i, line := range lines {
			if m := directoryLine.FindStringSubmatch(line); m != nil && present[m[1]] {
				lines[i] = m[1] + " " + m[2] + line[len(m[0]):]
			}
		}
		return lines
	}
	return blank(got), blank(want)
}

// Diff returns the first lines that only one list has, or nothing if they are equal.
func Diff(got, want []string) string {
	got, want = withoutClockTimes(got, want)
	var lines []string
	only := func(mark string, these, those []string) {
		others := map[string]bool{}
		for _, line := range those {
			others[line] = true
		}
		for _, line := range these {
			if !others[line] {
				lines = append(lines, line+mark)
			}
		}
	}
	only(" (got)", got, want)
	only(" (want)", want, got)
	slices.Sort(lines)
	return strings.Join(lines[:min(len(lines), 20)], "\n")
}
