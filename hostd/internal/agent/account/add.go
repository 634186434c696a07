package account

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/internal/contract/envd"
)

const firstID = 1000

var namePattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_.-]{0,31}$`)

// Add creates an account with its own group and a home under homes, unless Lookup finds it. It needs
// none of the image's programs.
func (d *Directory) Add(spec, homes string) (User, error) {
	name, _, _ := strings.Cut(spec, ":")
	user, err := d.user(name)
	if !errors.Is(err, envd.Unauthenticated) {
		return user, err
	}
	if !namePattern.MatchString(name) {
		return user, fmt.Errorf("%.100q is not a valid name for an account", name)
	}
	names := d.Names()
	id := freeID(names.passwd, firstID)
	user = User{Name: name, UID: id, Home: filepath.Join(homes, name)}
	shell := "/bin/bash"
	if _, err := os.Stat(shell); err != nil {
		shell = "/bin/sh"
	}
	var errs []error
	// An image with no passwd file gets root's entries too, or a program running as another user could not look root up.
	if names.passwd == "" {
		errs = append(errs, appendLine(d.passwd, "root:x:0:0:root:/root:"+shell))
	}
	if names.group == "" {
		errs = append(errs, appendLine(d.group, "root:x:0:"))
	}
	if user.GID, err = d.groupID(name); err != nil {
		user.GID = freeID(names.group, id)
		errs = append(errs, appendLine(d.group, fmt.Sprintf("%s:x:%d:", name, user.GID)))
	}
	errs = append(errs, appendLine(d.passwd, fmt.Sprintf("%s:x:%d:%d::%s:%s", name, user.UID, user.GID, user.Home, shell)))
	etc := filepath.Dir(d.passwd)
	if _, err := os.Stat(filepath.Join(etc, "shadow")); err == nil {
		errs = append(errs, appendLine(filepath.Join(etc, "shadow"), name+":*::0:99999:7:::"))
	}
	return user, errors.Join(append(errs, user.makeHome(filepath.Join(etc, "skel")))...)
}

func (u User) makeHome(skeleton string) error {
	if err := os.MkdirAll(u.Home, 0o755); err != nil {
		return err
	}
	_ = os.CopyFS(u.Home, os.DirFS(skeleton)) // the image may have none, or a home with those files already
	return filepath.WalkDir(u.Home, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Lchown(path, int(u.UID), int(u.GID))
	})
}

// AllowSudo lets the user run sudo without a password, once the image has it.
func (d *Directory) AllowSudo(user User) error {
	dir := filepath.Join(filepath.Dir(d.passwd), "sudoers.d")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	rule := fmt.Sprintf("#%d ALL=(ALL:ALL) NOPASSWD: ALL\n", user.UID)
	return os.WriteFile(filepath.Join(dir, fmt.Sprint("warren-", user.UID)), []byte(rule), 0o440)
}

func freeID(table string, from uint32) uint32 {
	taken := map[string]bool{}
	for row := range rows(table) {
		taken[row[2]] = true
	}
	for taken[strconv.FormatUint(uint64(from), 10)] {
		from++
	}
	return from
}

func appendLine(path, line string) error {
	table, err := readTable(path)
	if err != nil {
		return err
	}
	if table != "" && !strings.HasSuffix(table, "\n") {
		table += "\n"
	}
	return os.WriteFile(path, []byte(table+line+"\n"), 0o644)
}
