package volume

import (
	"context"
	"errors"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// refusal tells a file's own refusal, which is a bare errno, from a failure of the host.
func refusal(err error) (syscall.Errno, bool) {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return syscall.ENOSPC, true
	}
	errno, ok := err.(syscall.Errno) //nolint:errorlint // the host's own are wrapped
	return errno, ok
}

// call carries out a guest's request. A refusal is in the reply.
func (t *tree) call(ctx context.Context, session string, req fileop.Request) (reply fileop.Reply, err error) {
	switch err = t.admit(ctx); {
	case err != nil:
	case req.Op == fileop.Sync || req.Op.Changes():
		err = t.callAfter(ctx, session, req, &reply)
	case req.Op >= fileop.TestLock && req.Op <= fileop.LeaveLocks:
		err = t.askLocks(ctx, session, req, &reply)
	case req.Op == fileop.Read:
		err = t.readFor(ctx, req, &reply)
	default:
		err = t.view(func(x *index) error { return t.inspect(x, req, &reply) })
	}
	if errno, ok := refusal(err); ok {
		return fileop.Failure(req.ID, errno), nil
	}
	reply.ID = req.ID
	return reply, err
}

func (t *tree) readFor(ctx context.Context, req fileop.Request, reply *fileop.Reply) error {
	if req.Size < 0 || req.Size > fileop.MaxData {
		return syscall.EINVAL
	}
	data := make([]byte, req.Size)
	file, n, err := t.readData(ctx, req.Node, data, req.Offset)
	reply.Attr, reply.Data = file.Attr, data[:n]
	return err
}

func (t *tree) inspect(x *index, req fileop.Request, reply *fileop.Reply) (err error) {
	var n node
	switch req.Op {
	case fileop.Stat, fileop.Sync, fileop.Readlink:
		n, err = x.node(req.Node)
		if req.Op == fileop.Readlink {
			reply.Data = []byte(n.target)
		}
	case fileop.Lookup:
		n, err = x.lookup(req.Node, req.Name)
	case fileop.List:
		n, err = x.directory(req.Node)
		reply.N, reply.Data = int64(n.parent), fileop.EncodeEntries(x.list(req.Node, req.Name, listPage))
	case fileop.Measure:
		reply.Data = fileop.AppendFixed(nil, t.usage(x))
		return nil
	default:
		return syscall.ENOSYS
	}
	t.use(n)
	reply.Attr = n.Attr
	return err
}

// callAfter serves a change or a Sync, unless the guest's last change was lost.
func (t *tree) callAfter(ctx context.Context, session string, req fileop.Request, reply *fileop.Reply) error {
	tracked := req.Flags&fileop.Tracked != 0
	req.Flags &^= fileop.Tracked
	err := t.view(func(x *index) error {
		if kept, lost := x.lost(req.After); lost {
			reply.Errno, reply.N = uint32(fileop.Lost), int64(kept)
		} else if t.readOnly() && req.After > t.stored.Load() {
			return syscall.EROFS // this copy cannot tell what became of the change
		} else if req.Op == fileop.Sync {
			return t.inspect(x, req, reply)
		}
		return nil
	})
	if err != nil || reply.Errno != 0 {
		return err
	}
	var stamp uint64
	if req.Op != fileop.Sync {
		if err = t.admitChange(ctx); err == nil && req.Op == fileop.Write {
			err = t.joinPieces(ctx, req)
		}
		if err == nil {
			err = t.exclusive(func() error {
				defer func() { stamp = t.newest.Load() }()
				return t.changeOnce(session, req, &reply.Result)
			})
		}
	}
	// A lock that a successor did not know of could be given out twice.
	durable := req.Flags&fileop.Durable != 0 || req.Op == fileop.SetLocks && reply.Errno == 0
	if err == nil && (req.Op == fileop.Sync || durable || !tracked) {
		err = t.sync(ctx)
	}
	if tracked {
		reply.Data = fileop.AppendFixed(nil, fileop.Progress{Stamp: stamp, Stored: t.stored.Load()})
	}
	return err
}

// changeOnce needs mu locked.
func (t *tree) changeOnce(session string, req fileop.Request, result *fileop.Result) error {
	var repeated, unlocked bool
	locked := req.Flags&fileop.Locked != 0
	req.Flags &^= fileop.Locked
	err := t.read(func(x *index) error {
		unlocked = locked && !x.hasLocks(session)
		last, ok := x.receipt(session)
		if repeated = ok && req.ID == last.ID; repeated {
			*result = last
		} else if req.ID < last.ID {
			return syscall.EIO // it was held up on its way, and the guest has gone on without it
		}
		return nil
	})
	if err != nil || repeated {
		return err
	}
	note := func(x *index, r fileop.Result) {
		*result = r
		x.putReceipt(session, r)
	}
	switch {
	case req.Op == fileop.SetLocks:
		err = t.setLocks(session, req, note)
	case unlocked:
		err = fileop.LocksLost
	default:
		err = t.change(req, note)
	}
	if errno, ok := refusal(err); ok {
		return t.update(func(x *index) error {
			note(x, fileop.Failure(req.ID, errno).Result)
			return nil
		})
	}
	return err
}

// change calls note with the result, within the change's transaction. It needs mu locked.
func (t *tree) change(req fileop.Request, note func(*index, fileop.Result)) (err error) {
	resizes := req.Op == fileop.SetAttr && req.Flags&fileop.SetSize != 0
	if req.Op == fileop.Make || req.Op == fileop.Link {
		err = t.makeRoom(0, 1, req.Other)
	} else if req.Op == fileop.Write || resizes {
		req.Offset, err = t.roomFor(req)
	}
	if err != nil {
		return err
	}
	return t.update(func(x *index) (err error) {
		var n node
		result := fileop.Result{ID: req.ID}
		switch req.Op {
		case fileop.Make:
			n, err = x.make(req.Node, req.Name, req.Mode, req.UID, req.GID, string(req.Data))
		case fileop.Link:
			n, err = x.link(req.Node, req.Name, req.Other)
		case fileop.Remove:
			err = x.remove(req.Node, req.Name, req.Flags&fileop.Directory != 0)
		case fileop.Rename:
			err = x.rename(req.Node, req.Name, req.Other, req.NewName, req.Flags&fileop.NoReplace == 0)
		case fileop.SetAttr:
			if n, err = x.node(req.Node); err == nil && resizes {
				x.putNode(x.resize(n, req.Size))
			}
			if err == nil {
				n, err = x.setAttr(req.Args)
			}
		case fileop.Write:
			if n, err = x.node(req.Node); err == nil && len(req.Data) > 0 {
				result.N, err = int64(len(req.Data)), t.writeData(x, req.Node, req.Offset, req.Data)
				n = x.putNode(x.resize(n, max(n.Size, req.Offset+result.N)))
			}
		}
		if result.Attr = n.Attr; err == nil {
			t.use(n)
			note(x, result)
		}
		return err
	})
}
