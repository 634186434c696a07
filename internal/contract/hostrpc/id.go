package hostrpc

import (
	"strings"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// CheckID returns rpc.Invalid unless id can name a sandbox or a capture, and so a file. The error
// calls it an ID of that kind.
func CheckID(kind, id string) error {
	if id == "" || len(id) > 64 || strings.Trim(id, "abcdefghijklmnopqrstuvwxyz0123456789") != "" {
		return rpc.Errorf(rpc.Invalid, "%s ID %.80q is not 1 to 64 lower-case letters and digits", kind, id)
	}
	return nil
}
