// Package fileop is the protocol between a guest's mount of a persistent volume and hostd.
//
// hostd connects and says Hello, and the guest then sends requests. Files are named by numbers that
// are never used twice, and the host knows nothing of open files, so a mount can carry on over a
// new connection from any host.
//
// A session is one mount in one run of a sandbox. It makes one change at a time, with rising IDs,
// and the host remembers its last. So a change can be sent again within its session and happens
// once, but never in another: that would repeat what a fork's source, or the run before a
// rollback, has done already. Hold keeps changes from being in flight at a capture.
//
// A home answers a change before the store has it, so a change can be lost with the home. Each
// change therefore gets a stamp, and the guest sends its latest stamp with every change and Sync. A
// new home that lacks that change answers Lost. A change that is not Tracked is stored before it is
// answered, since its guest could not notice a loss.
//
// Guests live on in captures, so numbers and layouts here never change. Errors are Linux's.
package fileop

import "syscall"

// Limits.
const (
	MaxData   = 256 << 10
	MaxName   = 255
	MaxTarget = 4095
)

// Root is the number of a volume's top directory.
const Root = 1

// Op says what a request asks for.
type Op uint32

// The operations. Unless it says otherwise, each replies with the Attr of the file that it concerns.
const (
	Stat     Op = 1 // Node
	Lookup   Op = 2 // Name in Node
	List     Op = 3 // Node's Entries after Name, in Data; none at the end. N is Node's parent
	Read     Op = 4 // Size bytes of Node at Offset, in Data
	Readlink Op = 5 // Node's target, in Data
	Sync     Op = 6 // puts every change that was answered in the store
	Measure  Op = 7 // the volume's Usage, in Data

	TestLock   Op = 8  // another session's Lock that conflicts with the one in Data, if any. N is the locks' version
	AwaitLocks Op = 9  // returns once the locks' version is not Offset, or after some seconds
	RenewLocks Op = 10 // from hostd: the session lives. N is 1 if it has locks
	LeaveLocks Op = 11 // from hostd: the session has ended

	Make    Op = 32 // Name in Node, with Mode, UID, GID and a link's target in Data
	Link    Op = 33 // Name in Node for the file Other
	Remove  Op = 34 // Name in Node
	Rename  Op = 35 // Name in Node to NewName in Other
	SetAttr Op = 36 // Node's fields that Flags names
	Write   Op = 37 // Data to Node at Offset; N bytes were written
	// SetLocks makes the Locks in Data the session's only ones, or fails with EAGAIN. Other is the ticket
	// of the locks that the guest has, or 0, and N is the new ticket.
	SetLocks Op = 38

	Ready Op = 64 // answers Hello; no reply
	Held  Op = 65 // answers the Hold with the same ID; no reply
)

// Changes reports whether the operation must not happen twice.
func (op Op) Changes() bool { return op >= Make && op <= SetLocks }

// Flags of requests.
const (
	Directory = 1 << iota // Remove: it must be a directory, and otherwise must not
	NoReplace             // Rename
	Append                // Write: at the end, wherever that is
	SetMode
	SetUID
	SetGID
	SetSize
	SetAtime
	SetMtime
	Tracked // any change, or Sync: the request has After, and its reply has a Progress in Data
	Durable // Write: answer once it is in the store
	Locked  // any change: the guest has locks, and it must fail with LocksLost if the session has none
)

// Lost refuses a request whose After names a change that was lost. So was every change of the guest's
// with a stamp above N.
const Lost = syscall.ENOTRECOVERABLE

// Progress tells a guest how far its changes have got. Stamps rise, and changes can share one.
type Progress struct {
	// Stamp is that of the change. Every change up to Stored is in the store, unless it was Lost.
	Stamp, Stored uint64
}

// Args are the parts of a request that have a fixed size. Times are in nanoseconds since 1970.
type Args struct {
	ID             uint64
	Op             Op
	Flags          uint32
	Node, Other    uint64
	Offset, Size   int64
	Mode, UID, GID uint32
	Atime, Mtime   int64
}

// Request is a message from the guest.
type Request struct {
	Args
	Name, NewName string
	// After is the stamp of the guest's last change, or 0.
	After uint64
	Data  []byte
}

// Signal marks a message from the host that answers no request.
type Signal uint32

// The signals.
const (
	Hello   Signal = 1 // opens a connection, with the session in Data, and ends any Hold
	Hold    Signal = 2 // finish the change in flight, and begin no other
	Release Signal = 3 // ends a Hold
)

// Attr describes a file. Mode includes its type.
type Attr struct {
	Node                  uint64
	Size                  int64
	Mode, Links, UID, GID uint32
	Atime, Mtime, Ctime   int64
}

// Is reports whether the file has the type, such as syscall.S_IFDIR.
func (a Attr) Is(kind uint32) bool { return a.Mode&syscall.S_IFMT == kind }

// Result holds the parts of a reply that have a fixed size.
type Result struct {
	ID     uint64
	Signal Signal
	Errno  uint32
	N      int64
	Attr   Attr
}

// Reply is a message from the host.
type Reply struct {
	Result
	Data []byte
}

// Failure returns the reply to a request that failed.
func Failure(id uint64, errno syscall.Errno) Reply {
	return Reply{Result: Result{ID: id, Errno: uint32(errno)}}
}

// Entry is one name in a directory. Kind is the type's bits of a mode.
type Entry struct {
	Node uint64
	Kind uint32
	Name string
}

// Usage is how much of its limits a volume uses.
type Usage struct {
	Bytes, MaxBytes     int64
	Entries, MaxEntries int64
}
