package volumelink

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/hostd/internal/volume"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// homeTimeout is how long a request waits for its volume's home. The guest waits a little longer.
	homeTimeout = 90 * time.Second
	// tryTimeout gives up on a node or a home that has vanished in mid-call.
	tryTimeout = 20 * time.Second
)

// Router takes guests' requests to their volumes' homes.
type Router struct {
	Server *volume.Server
	// Nodes reaches any node of the control plane.
	Nodes  rpc.Client
	Logger *slog.Logger

	// warned is the Unix time of the last warning. A guest can cause them at will.
	warned atomic.Int64
}

// Call waits out a home that restarts or moves. The reply is ESTALE if the volume was deleted.
func (r *Router) Call(ctx context.Context, id, session string, req fileop.Request) fileop.Reply {
	limited, cancel := context.WithTimeout(ctx, homeTimeout)
	defer cancel()
	for delay := (backoff{}); ; {
		reply, err := r.local(limited, id, session, req)
		again := false
		// Relay after Unavailable too: a host that cannot reach the store does not learn that the volume has moved.
		if errors.Is(err, volume.ErrElsewhere) || errors.Is(err, rpc.Unavailable) {
			reply, err = r.relay(limited, id, session, req)
			again = errors.Is(err, rpc.Unavailable) || !errors.As(err, new(*rpc.Error))
		}
		switch {
		case err == nil:
			return reply
		case errors.Is(err, rpc.NotFound):
			return fileop.Failure(req.ID, syscall.ESTALE)
		case again && delay.wait(limited):
			continue
		}
		if now := time.Now().Unix(); ctx.Err() == nil && r.warned.Swap(now) != now {
			r.Logger.Warn("a guest's use of a persistent volume failed", "volume", id, "error", err)
		}
		return fileop.Failure(req.ID, syscall.EIO)
	}
}

func (r *Router) local(ctx context.Context, id, session string, req fileop.Request) (fileop.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, tryTimeout)
	defer cancel()
	return r.Server.Call(ctx, id, session, req)
}

func (r *Router) relay(ctx context.Context, id, session string, req fileop.Request) (fileop.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, tryTimeout)
	defer cancel()
	body, err := r.Nodes.Post(ctx, hostrpc.VolumeRelayPath+id+"/"+session, bytes.NewReader(req.Encode()))
	if err != nil {
		return fileop.Reply{}, err
	}
	defer body.Close()
	reply, err := fileop.ReadReply(body)
	_, _ = body.Read(make([]byte, 1)) // seeing the end frees the connection for the next call
	return reply, err
}
