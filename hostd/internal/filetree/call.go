package filetree

import (
	"errors"
	"syscall"
	"time"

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
func (t *tree) call(session string, req fileop.Request) (reply fileop.Reply, err error) {
	switch {
	case req.Op == fileop.Sync:
		if err = t.view(func(x *index) error { return t.inspect(x, req, &reply) }); err == nil {
			err = t.syncData(req.Node)
		}
	case req.Op.Changes():
		err = t.exclusive(func() error { return t.changeOnce(session, req, &reply.Result) })
	default:
		err = t.view(func(x *index) error { return t.inspect(x, req, &reply) })
	}
	if errno, ok := refusal(err); ok {
		return fileop.Failure(req.ID, errno), nil
	}
	reply.ID = req.ID
	return reply, err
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
	case fileop.Read:
		if reply.Attr, err = t.regular(x, req.Node); err == nil {
			reply.Data, err = t.readData(reply.Attr, req.Offset, req.Size)
		}
		return err
	case fileop.Measure:
		reply.Data = fileop.AppendFixed(nil, t.usage())
		return nil
	default:
		return syscall.ENOSYS
	}
	if err == nil {
		reply.Attr, err = t.describe(n)
	}
	return err
}

func (t *tree) changeOnce(session string, req fileop.Request, result *fileop.Result) error {
	if last, ok := t.receipts[session]; ok && req.ID == last.ID {
		*result = last.Result
		return nil
	} else if req.ID < last.ID {
		return syscall.EIO // it was held up on its way, and the guest has gone on without it
	}
	result.ID = req.ID
	err := t.change(session, req, result)
	if errno, ok := refusal(err); ok {
		*result, err = fileop.Failure(req.ID, errno).Result, nil
	}
	if err == nil {
		t.receipts[session] = receipt{*result, time.Now()}
	}
	return err
}

func (t *tree) change(session string, req fileop.Request, result *fileop.Result) error {
	switch {
	case req.Op == fileop.Make || req.Op == fileop.Link:
		if err := t.makeRoom(0, 1, req.Other); err != nil {
			return err
		}
	case req.Op == fileop.Write || req.Op == fileop.SetAttr && req.Flags&fileop.SetSize != 0:
		if err := t.changeBytes(session, req, result); err != nil || req.Op == fileop.Write || req.Flags == fileop.SetSize {
			return err
		}
	}
	return t.update(func(x *index) (err error) {
		var n node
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
			if n, err = x.setAttr(req.Args); err == nil && req.Flags&fileop.SetMtime != 0 {
				err = t.setMtime(req.Node, req.Mtime)
			}
		}
		if err == nil {
			result.Attr, err = t.describe(n)
			x.putReceipt(session, *result)
		}
		return err
	})
}

// changeBytes writes or truncates.
func (t *tree) changeBytes(session string, req fileop.Request, result *fileop.Result) error {
	describe := func(x *index) (err error) {
		result.Attr, err = t.regular(x, req.Node)
		return err
	}
	if err := t.read(describe); err != nil {
		return err
	}
	result.N = int64(len(req.Data))
	switch {
	case req.Op == fileop.SetAttr:
		if err := t.truncate(result.Attr, req.Size); err != nil {
			return err
		}
		return t.read(describe)
	case req.Flags&fileop.Append != 0:
		return t.appendOnce(session, result.Attr, req)
	default:
		return t.writeData(result.Attr, req.Offset, req.Data)
	}
}
