package fileop

import (
	"encoding/binary"
	"syscall"
)

// The guest arbitrates locks between its own processes, and the home between sessions. The home gives a session's locks a
// ticket, which changes whenever they do. A later session of the same sandbox takes the locks over by sending that ticket,
// unless another session has taken one of them meanwhile.

// MaxLocks bounds the locks of a session.
const MaxLocks = 1024

// LocksLost is the error for a guest that relies on locks which its session no longer has.
const LocksLost = syscall.ENOLCK

// Lock covers the bytes of a file from Start through End.
type Lock struct {
	Node, Start, End uint64
	// Locks of flock and those of fcntl do not affect each other.
	Exclusive, Flock bool
}

// Overlaps reports whether the locks are of one kind, and share a byte.
func (l Lock) Overlaps(other Lock) bool {
	return l.Node == other.Node && l.Flock == other.Flock && l.Start <= other.End && other.Start <= l.End
}

// Conflicts reports whether two owners cannot have the locks at once.
func (l Lock) Conflicts(other Lock) bool {
	return l.Overlaps(other) && (l.Exclusive || other.Exclusive)
}

// EncodeLocks returns the Data of a request or a reply.
func EncodeLocks(locks ...Lock) []byte {
	b, _ := binary.Append(nil, order, locks) // a Lock has a fixed size
	return b
}

// DecodeLocks is the reverse of EncodeLocks.
func DecodeLocks(b []byte) ([]Lock, error) {
	size := binary.Size(Lock{})
	if len(b)%size != 0 || len(b) > MaxLocks*size {
		return nil, ErrMalformed
	}
	locks := make([]Lock, len(b)/size)
	_, err := binary.Decode(b, order, locks)
	return locks, err
}
