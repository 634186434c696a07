// Package jsonfile reads and replaces small files that hold one JSON value.
package jsonfile

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"

	"github.com/warren-vm/warren/internal/atomicfile"
)

// Read decodes a file. If there is none, the error is fs.ErrNotExist.
func Read(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	return nil
}

// ReadVersion is Read for a format that has versions. It fails unless the field that version points to becomes want.
func ReadVersion(path string, into any, version *int, want int) error {
	if err := Read(path, into); err != nil || *version == want {
		return err
	}
	return fmt.Errorf("%s has format version %d, and this release reads %d", path, *version, want)
}

// Write replaces a file as atomicfile.Write does.
func Write(path string, value any, mode fs.FileMode) error {
	data, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return atomicfile.Write(path, append(data, '\n'), mode)
}
