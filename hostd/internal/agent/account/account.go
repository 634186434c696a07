// Package account finds the guest's users and groups, and keeps the defaults of commands.
package account

import (
	"errors"
	"fmt"
	"iter"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const maxTableBytes = 16 << 20

// User is who a call acts for.
type User struct {
	Name     string
	UID, GID uint32
	Home     string
	// GroupGiven says that the caller chose GID. As in Docker, the user then has no other group.
	GroupGiven bool
}

// Directory answers from the passwd and group files. It reads them anew for each call, since any
// command may have changed them.
type Directory struct {
	passwd, group string
	defaults      atomic.Pointer[agentapi.Defaults]
}

// NewDirectory returns the directory kept in etcDir. Its default user is root.
func NewDirectory(etcDir string) *Directory {
	d := &Directory{passwd: filepath.Join(etcDir, "passwd"), group: filepath.Join(etcDir, "group")}
	d.SetDefaults(agentapi.Defaults{})
	return d
}

// SetDefaults replaces the defaults. The user need not exist yet.
func (d *Directory) SetDefaults(defaults agentapi.Defaults) { d.defaults.Store(&defaults) }

// Defaults returns the defaults, which must not be changed.
func (d *Directory) Defaults() agentapi.Defaults { return *d.defaults.Load() }

// Lookup finds a user given as in a Dockerfile: a name or a number, and optionally ":group". Empty
// means the default user. Root and numbers need no entry. An unknown name is envd.Unauthenticated.
func (d *Directory) Lookup(spec string) (User, error) {
	if spec == "" {
		spec = d.Defaults().User
	}
	name, group, _ := strings.Cut(spec, ":")
	user, err := d.user(name)
	if err != nil || group == "" {
		return user, err
	}
	user.GroupGiven = true
	user.GID, err = d.groupID(group)
	return user, err
}

func (d *Directory) user(name string) (User, error) {
	if name == "" {
		name = "root"
	}
	table, err := readTable(d.passwd)
	if err != nil {
		return User{}, err
	}
	number, numeric := parseID(name)
	for row := range rows(table) {
		uid, validUID := parseID(row[2])
		gid, validGID := parseID(row[3])
		if validUID && validGID && (row[0] == name || numeric && uid == number) {
			return User{Name: row[0], UID: uid, GID: gid, Home: filepath.Join("/", row[5])}, nil
		}
	}
	switch {
	case name == "root" || numeric && number == 0:
		return User{Name: "root", Home: "/root"}, nil
	case numeric:
		return User{Name: name, UID: number, Home: "/"}, nil
	}
	return User{}, envd.Errorf(envd.Unauthenticated, "invalid username: '%s' is not in the sandbox's /etc/passwd", name)
}

func (d *Directory) groupID(name string) (uint32, error) {
	if gid, ok := parseID(name); ok {
		return gid, nil
	}
	table, err := readTable(d.group)
	if err != nil {
		return 0, err
	}
	for row := range rows(table) {
		if gid, ok := parseID(row[2]); ok && row[0] == name {
			return gid, nil
		}
	}
	if name == "root" {
		return 0, nil
	}
	return 0, envd.Errorf(envd.Unauthenticated, "invalid group: '%s' is not in the sandbox's /etc/group", name)
}

// Groups returns the user's own group and, unless that was given, those that list the user as a member.
func (d *Directory) Groups(user User) ([]uint32, error) {
	groups := []uint32{user.GID}
	if user.GroupGiven {
		return groups, nil
	}
	table, err := readTable(d.group)
	for row := range rows(table) {
		for member := range strings.SplitSeq(row[3], ",") {
			if member != user.Name {
				continue
			}
			if gid, ok := parseID(row[2]); ok && !slices.Contains(groups, gid) {
				groups = append(groups, gid)
			}
		}
	}
	return groups, err
}

// Names is a snapshot of the passwd and group files, for turning IDs into names.
type Names struct{ passwd, group string }

// Names reads the tables once, for a call that may describe many files.
func (d *Directory) Names() Names {
	// Without a table, owners are shown as numbers.
	passwd, _ := readTable(d.passwd)
	group, _ := readTable(d.group)
	return Names{passwd, group}
}

// User returns a user's name, or else the number.
func (n Names) User(uid uint32) string { return nameOf(n.passwd, uid) }

// Group returns a group's name, or else the number.
func (n Names) Group(gid uint32) string { return nameOf(n.group, gid) }

func nameOf(table string, id uint32) string {
	number := strconv.FormatUint(uint64(id), 10)
	for row := range rows(table) {
		if row[2] == number {
			return row[0]
		}
	}
	if id == 0 {
		return "root"
	}
	return number
}

func parseID(s string) (uint32, bool) {
	n, err := strconv.ParseUint(s, 10, 32)
	return uint32(n), err == nil && n != 1<<32-1 // to the kernel, -1 means "leave unchanged"
}

// rows yields the first fields of each line. Those that a line lacks are empty.
func rows(table string) iter.Seq[[6]string] {
	return func(yield func([6]string) bool) {
		for line := range strings.Lines(table) {
			line = strings.TrimSpace(line)
			if line == "" || line[0] == '#' {
				continue
			}
			var row [6]string
			for i := range row {
				row[i], line, _ = strings.Cut(line, ":")
			}
			if !yield(row) {
				return
			}
		}
	}
}

// readTable treats a missing file as empty. It is on every command's path, and makes half the
// system calls of os.ReadFile.
func readTable(path string) (string, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.ENOENT) {
		return "", nil
	}
	if err != nil {
		return "", fmt.Errorf("open %s: %w", path, err)
	}
	defer unix.Close(fd)
	var table strings.Builder
	var buf [2048]byte
	for table.Len() <= maxTableBytes {
		n, err := unix.Read(fd, buf[:])
		if err != nil {
			return "", fmt.Errorf("read %s: %w", path, err)
		}
		if n == 0 {
			return table.String(), nil
		}
		table.Write(buf[:n])
	}
	return "", fmt.Errorf("%s exceeds %d bytes", path, maxTableBytes)
}
