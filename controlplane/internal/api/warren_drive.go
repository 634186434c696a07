package api

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

const maxMountPointBytes = 1024

// guestMounts are the directories that every guest mounts a file system of its own on.
var guestMounts = []string{"dev", "proc", "run", "sys"}

// readDrives checks each drive by itself. The leader checks them against each other and the parent's.
func readDrives(given []client.Drive) (drives []state.Drive, _ error) {
	if err := checkRange("the number of drives", len(given), 0, hostrpc.MaxDrives); err != nil {
		return nil, err
	}
	for i, d := range given {
		if _, err := imageref.Parse(d.Image); err != nil {
			return nil, invalidf("the image of drive %d: %v", i+1, err)
		}
		if err := checkMountPoint(fmt.Sprint("drive ", i+1), d.Path); err != nil {
			return nil, err
		}
		if slices.ContainsFunc(drives, func(other state.Drive) bool { return other.Path == d.Path }) {
			return nil, invalidf("two drives have the path %.100q", d.Path)
		}
		drives = append(drives, state.Drive(d))
	}
	return drives, nil
}

func checkMountPoint(of, p string) error {
	switch top, _, _ := strings.Cut(strings.TrimPrefix(p, "/"), "/"); {
	case !path.IsAbs(p) || path.Clean(p) != p || len(p) > maxMountPointBytes || strings.ContainsFunc(p, unicode.IsControl):
		return invalidf(`the path of %s is %.100q, and must be absolute, at most %d bytes, and without "..", a final "/" or a control character`,
			of, p, maxMountPointBytes)
	case top == "" || slices.Contains(guestMounts, top):
		return invalidf("the path of %s is %.100q, and cannot be / or lie in /dev, /proc, /run or /sys", of, p)
	}
	return nil
}

func wireDrive(d state.Drive) client.Drive { return client.Drive(d) }
