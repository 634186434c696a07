package files

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	metadataHeader    = "x-metadata-"
	metadataAttribute = "user.e2b."

	maxMetadataKeyBytes = 255 - len(metadataAttribute)
	maxMetadataBytes    = 4096
)

// parseMetadata returns the metadata in an upload's headers.
func parseMetadata(header http.Header) (map[string]string, error) {
	metadata, size := map[string]string{}, 0
	for name, values := range header {
		key, ok := strings.CutPrefix(strings.ToLower(name), metadataHeader)
		if !ok {
			continue
		}
		value := values[0]
		if key == "" || len(key) > maxMetadataKeyBytes {
			return nil, envd.Errorf(envd.InvalidArgument, "a metadata key must have 1 to %d bytes", maxMetadataKeyBytes)
		}
		if strings.ContainsFunc(key+value, func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, envd.Errorf(envd.InvalidArgument, "the metadata %q must be printable ASCII", key)
		}
		metadata[key] = value
		size += len(key) + len(value)
	}
	if size > maxMetadataBytes {
		return nil, envd.Errorf(envd.InvalidArgument, "the metadata has %d bytes, and the limit is %d", size, maxMetadataBytes)
	}
	return metadata, nil
}

// sized calls a function of the getxattr family with a buffer that is large enough. Failure gives
// nothing: the file system may have no attributes, or they may have just changed.
func sized(get func([]byte) (int, error)) (string, bool) {
	size, err := get(nil)
	if err != nil || size == 0 {
		return "", err == nil
	}
	buf := make([]byte, size)
	if size, err = get(buf); err != nil {
		return "", false
	}
	return string(buf[:size]), true
}

func metadataKeys(path string) (keys []string) {
	list, _ := sized(func(buf []byte) (int, error) { return unix.Listxattr(path, buf) })
	for name := range strings.SplitSeq(list, "\x00") {
		if key, ok := strings.CutPrefix(name, metadataAttribute); ok {
			keys = append(keys, key)
		}
	}
	return keys
}

func readMetadata(path string) (metadata map[string]string) {
	for _, key := range metadataKeys(path) {
		if value, ok := sized(func(buf []byte) (int, error) { return unix.Getxattr(path, metadataAttribute+key, buf) }); ok {
			if metadata == nil {
				metadata = map[string]string{}
			}
			metadata[key] = value
		}
	}
	return metadata
}

// replaceMetadata replaces the extended attributes that hold a file's metadata, and keeps its others.
func replaceMetadata(path string, metadata map[string]string) error {
	for _, key := range metadataKeys(path) {
		if err := unix.Removexattr(path, metadataAttribute+key); err != nil && !errors.Is(err, unix.ENODATA) {
			return fmt.Errorf("remove the metadata %q of '%s': %w", key, path, err)
		}
	}
	for key, value := range metadata {
		err := unix.Setxattr(path, metadataAttribute+key, []byte(value), 0)
		if errors.Is(err, unix.ENOSPC) {
			return fmt.Errorf("store the metadata %q of '%s' (a file's attributes share one disk block): %w", key, path, err)
		}
		if err != nil {
			return fmt.Errorf("store the metadata %q of '%s': %w", key, path, err)
		}
	}
	return nil
}
