package dev

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

const (
	logPoll = 100 * time.Millisecond
	// maxLogBytes is the size at which a child's log file starts afresh.
	maxLogBytes = 32 << 20
	tailLines   = 10
)

// logFile is where a child writes. A pipe would be simpler, but would kill the child in the middle
// of its clean-up once the supervisor is gone.
type logFile struct {
	file   *os.File
	to     io.Writer
	offset int64
	last   []string
}

func openLog(path string, to io.Writer) (*logFile, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	l := &logFile{file: file, to: to}
	if l.offset, err = file.Seek(0, io.SeekEnd); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

// copy passes on the lines that are new.
func (l *logFile) copy() {
	r := bufio.NewReader(io.NewSectionReader(l.file, l.offset, maxLogBytes))
	for {
		line, err := r.ReadString('\n')
		if err != nil {
			break
		}
		l.offset += int64(len(line))
		l.last = append(l.last[max(0, len(l.last)-tailLines+1):], line)
		_, _ = io.WriteString(l.to, line) // the file still has it
	}
	if l.offset > maxLogBytes && l.file.Truncate(0) == nil {
		l.offset = 0
	}
}

// tail returns the last lines since clearTail, to be appended to an error.
func (l *logFile) tail() string {
	if len(l.last) == 0 {
		return ""
	}
	return ":\n" + strings.TrimSpace(strings.Join(l.last, ""))
}

func (l *logFile) clearTail() { l.last = nil }

func (l *logFile) close() { _ = l.file.Close() }

// prefixed names the source of each line. It takes one line per write.
type prefixed struct {
	w    io.Writer
	name string
}

func (p prefixed) Write(line []byte) (int, error) {
	_, err := fmt.Fprintf(p.w, "%-7s | %s", p.name, line)
	return len(line), err
}

type lockedWriter struct {
	mu sync.Mutex
	w  io.Writer
}

func (l *lockedWriter) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(p)
}
