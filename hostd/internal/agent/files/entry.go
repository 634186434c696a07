package files

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// The range of a Protobuf timestamp, in Unix seconds: the years 1 to 9999.
const minTimestamp, maxTimestamp = -62135596800, 253402300799

func describe(path string, names account.Names) (envd.Entry, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return envd.Entry{}, err
	}
	modified := info.ModTime()
	entry := envd.Entry{
		Name:         filepath.Base(path),
		Path:         path,
		Size:         info.Size(),
		Permissions:  info.Mode().String(),
		ModifiedTime: time.Unix(min(max(modified.Unix(), minTimestamp), maxTimestamp), int64(modified.Nanosecond())).UTC(),
		IsSymlink:    info.Mode()&fs.ModeSymlink != 0,
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		entry.Owner, entry.Group = names.User(stat.Uid), names.Group(stat.Gid)
	}
	if entry.IsSymlink {
		if entry.SymlinkTarget, err = filepath.EvalSymlinks(path); err != nil {
			entry.SymlinkTarget, _ = os.Readlink(path) // it dangles or loops
		}
		if target, err := os.Stat(path); err == nil {
			info = target
		}
	}
	entry.Mode = uint32(info.Mode().Perm())
	switch {
	case info.Mode().IsRegular():
		entry.Type = envd.TypeFile
	case info.IsDir():
		entry.Type = envd.TypeDirectory
	case info.Mode()&fs.ModeSymlink != 0:
		entry.Type = envd.TypeSymlink
	}
	entry.Metadata = readMetadata(path)
	return entry, nil
}
