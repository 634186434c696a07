package state

import (
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state/packed"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// newCodec returns the codec of a record whose fields are exported.
func newCodec[T any]() codec[T] { return packed.NewCodec[T](reflect.TypeFor[hostrpc.Class]()) }

type counterCodec struct{}

func (counterCodec) Pack(key string, c *counter) packed.Entry {
	return packed.Entry{Key: key, Value: strconv.Itoa(c.n)}
}

func (counterCodec) Unpack(e packed.Entry) counter {
	n, _ := strconv.Atoi(e.Value) // Pack wrote it
	return counter{e.Key, n}
}

type oldestCheckpointCodec struct{}

func (oldestCheckpointCodec) Pack(key string, c *oldestCheckpoint) packed.Entry {
	return packed.Entry{Key: key, Value: strconv.FormatInt(c.at.UnixNano(), 36)}
}

func (oldestCheckpointCodec) Unpack(e packed.Entry) oldestCheckpoint {
	nanoseconds, _ := strconv.ParseInt(e.Value, 36, 64) // Pack wrote it
	return oldestCheckpoint{e.Key, e.Key[strings.LastIndexByte(e.Key, '/')+1:], time.Unix(0, nanoseconds).UTC()}
}
