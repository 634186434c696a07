package envd

import "time"

// FileType is the type of an entry. It is empty for devices, pipes and sockets.
type FileType string

// The file types. A symbolic link has its target's type, or TypeSymlink if it dangles.
const (
	TypeFile      FileType = "FILE_TYPE_FILE"
	TypeDirectory FileType = "FILE_TYPE_DIRECTORY"
	TypeSymlink   FileType = "FILE_TYPE_SYMLINK"
)

// Entry describes a file.
type Entry struct {
	Name          string            `json:"name"`
	Path          string            `json:"path"`
	Type          FileType          `json:"type,omitempty"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	IsSymlink     bool              `json:"isSymlink,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

// PathRequest is the request of Stat, MakeDir and Remove.
type PathRequest struct {
	Path string `json:"path"`
}

// EntryResponse is the reply of Stat, MakeDir and Move.
type EntryResponse struct {
	Entry Entry `json:"entry"`
}

// ListDirRequest is the request of ListDir.
type ListDirRequest struct {
	Path string `json:"path"`
	// Depth is 1 if zero.
	Depth uint32 `json:"depth,omitempty"`
}

// ListDirResponse is the reply of ListDir.
type ListDirResponse struct {
	Entries []Entry `json:"entries"`
}

// MoveRequest is the request of Move.
type MoveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

// WatchRequest is the request of WatchDir and CreateWatcher.
type WatchRequest struct {
	Path               string `json:"path"`
	Recursive          bool   `json:"recursive,omitempty"`
	IncludeEntry       bool   `json:"includeEntry,omitempty"`
	AllowNetworkMounts bool   `json:"allowNetworkMounts,omitempty"`
}

// EventType says what happened to a watched file.
type EventType string

// The event types. A rename is EventRename for the old name and EventCreate for the new.
const (
	EventCreate EventType = "EVENT_TYPE_CREATE"
	EventWrite  EventType = "EVENT_TYPE_WRITE"
	EventRemove EventType = "EVENT_TYPE_REMOVE"
	EventRename EventType = "EVENT_TYPE_RENAME"
	EventChmod  EventType = "EVENT_TYPE_CHMOD"
)

// FileEvent is a change under a watched directory.
type FileEvent struct {
	// Name is relative to the watched directory.
	Name  string    `json:"name"`
	Type  EventType `json:"type"`
	Entry *Entry    `json:"entry,omitempty"`
}

// WatchResponse is a message of the WatchDir stream. It has one field set.
type WatchResponse struct {
	Start      *Empty     `json:"start,omitempty"`
	Filesystem *FileEvent `json:"filesystem,omitempty"`
	Keepalive  *Empty     `json:"keepalive,omitempty"`
}

// Watcher is the reply of CreateWatcher, and the request of GetWatcherEvents and RemoveWatcher.
type Watcher struct {
	ID string `json:"watcherId"`
}

// WatcherEvents is the reply of GetWatcherEvents.
type WatcherEvents struct {
	Events []FileEvent `json:"events"`
}

// Upload is one element of the reply to an upload.
type Upload struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}
