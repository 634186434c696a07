package volume

import (
	"context"
	"errors"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// refusal returns the errno of an error that the guest should see, such as ENOENT. It reports false for a failure of the
// host.
func refusal(err error) (syscall.Errno, bool) {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return syscall.ENOSPC, true
	}
	errno, ok := err.(syscall.Errno) //nolint:errorlint // the host's own are wrapped
	return errno, ok
}

// call carries out a guest's request. An errno for the guest is in the reply, and an error is the host's.
func (v *volume) call(ctx context.Context, session string, req fileop.Request) (reply fileop.Reply, err error) {
	switch err = v.admit(ctx); {
	case err != nil:
	case req.Op == fileop.Sync || req.Op.Changes():
		err = v.callAfter(ctx, session, req, &reply)
	case req.Op >= fileop.TestLock && req.Op <= fileop.LeaveLocks:
		err = v.askLocks(ctx, session, req, &reply)
	case req.Op == fileop.Read:
		err = v.readFor(ctx, req, &reply)
	default:
		err = v.view(func(x *index) error { return v.inspect(x, req, &reply) })
	}
	if errno, ok := refusal(err); ok {
		return fileop.Failure(req.ID, errno), nil
	}
	reply.ID = req.ID
	return reply, err
}

func (v *volume) readFor(ctx context.Context, req fileop.Request, reply *fileop.Reply) error {
	if req.Size < 0 || req.Size > fileop.MaxData {
		return syscall.EINVAL
	}
	data := make([]byte, req.Size)
	file, n, err := v.readData(ctx, req.Node, data, req.Offset)
	reply.Attr, reply.Data = file.Attr, data[:n]
	return err
}

func (v *volume) inspect(x *index, req fileop.Request, reply *fileop.Reply) (err error) {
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
		reply.Data = fileop.AppendFixed(nil, v.usage(x))
		return nil
	default:
		return syscall.ENOSYS
	}
	v.use(n)
	reply.Attr = n.Attr
	return err
}

// callAfter serves a change or a Sync, unless the guest's last change was lost.
func (v *volume) callAfter(ctx context.Context, session string, req fileop.Request, reply *fileop.Reply) error {
	tracked := req.Flags&fileop.Tracked != 0
	req.Flags &^= fileop.Tracked
	err := v.view(func(x *index) error {
		if kept, lost := x.lost(req.After); lost {
			reply.Errno, reply.N = uint32(fileop.Lost), int64(kept)
		} else if v.readOnly() && req.After > v.stored.Load() {
			return syscall.EROFS // this copy cannot tell what became of the change
		} else if req.Op == fileop.Sync {
			return v.inspect(x, req, reply)
		}
		return nil
	})
	if err != nil || reply.Errno != 0 {
		return err
	}
	var stamp uint64
	if req.Op != fileop.Sync {
		if err = v.admitChange(ctx); err == nil && req.Op == fileop.Write {
			err = v.joinPieces(ctx, req)
		}
		if err == nil {
			err = v.exclusive(func() error {
				defer func() { stamp = v.newest.Load() }()
				return v.changeOnce(session, req, &reply.Result)
			})
		}
	}
	// Locks are stored before they are granted, or the next home could give one out twice.
	durable := req.Flags&fileop.Durable != 0 || req.Op == fileop.SetLocks && reply.Errno == 0
	if err == nil && (req.Op == fileop.Sync || durable || !tracked) {
		err = v.sync(ctx)
	}
	if tracked {
		reply.Data = fileop.AppendFixed(nil, fileop.Progress{Stamp: stamp, Stored: v.stored.Load()})
	}
	return err
}

// changeOnce makes a change, or returns its earlier result if the request is a repeat. The caller holds mu for writing.
func (v *volume) changeOnce(session string, req fileop.Request, result *fileop.Result) error {
	var repeated, unlocked bool
	locked := req.Flags&fileop.Locked != 0
	req.Flags &^= fileop.Locked
	err := v.read(func(x *index) error {
		unlocked = locked && !x.hasLocks(session)
		last, ok := x.lastResult(session)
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
		x.putLastResult(session, r)
	}
	switch {
	case req.Op == fileop.SetLocks:
		err = v.setLocks(session, req, note)
	case unlocked:
		err = fileop.LocksLost
	default:
		err = v.change(req, note)
	}
	if errno, ok := refusal(err); ok {
		return v.update(func(x *index) error {
			note(x, fileop.Failure(req.ID, errno).Result)
			return nil
		})
	}
	return err
}

// change makes a change, and calls note with the result within its transaction. The caller holds mu for writing.
func (v *volume) change(req fileop.Request, note func(*index, fileop.Result)) (err error) {
	resizes := req.Op == fileop.SetAttr && req.Flags&fileop.SetSize != 0
	if req.Op == fileop.Make || req.Op == fileop.Link {
		err = v.makeRoom(0, 1, req.Other)
	} else if req.Op == fileop.Write || resizes {
		req.Offset, err = v.roomFor(req)
	}
	if err != nil {
		return err
	}
	return v.update(func(x *index) (err error) {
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
				result.N, err = int64(len(req.Data)), v.writeData(x, req.Node, req.Offset, req.Data)
				n = x.putNode(x.resize(n, max(n.Size, req.Offset+result.N)))
			}
		}
		if result.Attr = n.Attr; err == nil {
			v.use(n)
			note(x, result)
		}
		return err
	})
}
