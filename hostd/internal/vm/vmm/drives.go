package vmm

import (
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

// ReadOnly reports whether the guest must be shown a drive as read-only, which its file's mode says.
// If the file cannot be examined, the VMM fails to open it too.
func (j Jail) ReadOnly(drive int) bool {
	if drive == 0 {
		return false
	}
	info, err := os.Stat(filepath.Join(j.Volumes, storageapi.DriveFile(drive)))
	return err == nil && info.Mode()&0o200 == 0
}
