package ids

import "strings"

// Names reports whether id has the form of this kind's IDs.
func (k Kind) Names(id string) bool { return len(id) == length && strings.HasPrefix(id, string(k)) }
