package volumefs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	opRead  = 15
	opWrite = 16
	opPoll  = 40

	// In a message, data begins at dataStart, which is a page boundary, and its header just before.
	dataStart   = 4096
	inBytes     = int(unsafe.Sizeof(fuse.WriteIn{}))
	headerBytes = int(unsafe.Sizeof(fuse.OutHeader{}))
)

type message = [dataStart + fuse.MAX_KERNEL_WRITE + dataStart]byte

var messages = sync.Pool{New: func() any { return new(message) }}

// conn is the connection to the kernel. go-fuse's own server allocates for each request, and takes
// locks that the whole mount shares. So reads and writes that need no waiting are answered here,
// and go-fuse is given the rest.
type conn struct {
	fd      int
	handler *handler
	rest    *fuse.ProtocolServer
	options *fuse.MountOptions

	idle    atomic.Int32 // readers that wait for a request
	maxIdle int32
	readers sync.WaitGroup
	read    func() // readRequests, bound once so that starting a reader does not allocate
}

func newConn(fd int, h *handler, options *fuse.MountOptions) *conn {
	c := &conn{fd: fd, handler: h, rest: fuse.NewProtocolServer(h, options), options: options, maxIdle: int32(min(max(runtime.GOMAXPROCS(0), 2), 16))}
	c.read = c.readRequests
	return c
}

// mount allows devices, of which the file system has only those that AddDevice makes.
func mount(path string, h *handler, options *fuse.MountOptions) (*conn, error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: "/dev/fuse", Err: err}
	}
	data := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,max_read=%d,default_permissions,allow_other", fd, unix.S_IFDIR, options.MaxWrite)
	if err := unix.Mount("warren", path, "fuse.warren", unix.MS_NOSUID, data); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	c := newConn(fd, h, options)
	greeting := messages.Get().(*message)
	defer messages.Put(greeting)
	request, err := c.receive(greeting)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	c.answer(request)
	return c, nil
}

// serve returns once the kernel has ended the connection, and no request is in progress.
func (c *conn) serve() {
	c.startReader()
	c.readers.Wait()
}

func (c *conn) close() error { return unix.Close(c.fd) }

func (c *conn) startReader() {
	c.idle.Add(1)
	c.readers.Add(1)
	go c.read()
}

// readRequests sees to it that some reader is always idle, since any request can block.
func (c *conn) readRequests() {
	defer c.readers.Done()
	m := messages.Get().(*message)
	defer messages.Put(m)
	for {
		request, err := c.receive(m)
		if err != nil {
			if !errors.Is(err, unix.ENODEV) {
				c.options.Logger.Printf("Cannot read a FUSE request: %v", err)
			}
			return
		}
		if c.idle.Add(-1) == 0 {
			c.startReader()
		}
		c.answer(request)
		if !c.stay() {
			return
		}
	}
}

// stay counts a reader as idle again, unless enough are.
func (c *conn) stay() bool {
	for idle := c.idle.Load(); idle < c.maxIdle; idle = c.idle.Load() {
		if c.idle.CompareAndSwap(idle, idle+1) {
			return true
		}
	}
	return false
}

func (c *conn) receive(m *message) ([]byte, error) {
	for {
		p := m[dataStart-inBytes:]
		if n, err := unix.Read(c.fd, p); err == nil {
			return p[:n], nil
		} else if !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ENOENT) {
			return nil, err
		}
	}
}

func (c *conn) answer(request []byte) {
	m := messages.Get().(*message)
	defer messages.Put(m)
	reply := m[dataStart-headerBytes:]
	if n, code := c.answerNow(request, reply[headerBytes:]); code != mustWait {
		c.send(reply[:headerBytes+n], (*fuse.InHeader)(unsafe.Pointer(&request[0])).Unique, code)
	} else if n, _ := c.rest.HandleRequest([][]byte{request}, [][]byte{reply}); n > 0 {
		_, _ = unix.Write(c.fd, reply[:n])
	}
}

// answerNow fills in the body of a reply, and returns its length. The status can be mustWait.
func (c *conn) answerNow(request, body []byte) (n int, code fuse.Status) {
	defer func() {
		if recover() != nil {
			n, code = 0, mustWait // go-fuse reports the panic, and fails only this request
		}
	}()
	switch in := unsafe.Pointer(&request[0]); (*fuse.InHeader)(in).Opcode {
	case opRead:
		data, code := c.handler.readInto(impatient, (*fuse.ReadIn)(in), body)
		return len(data), code
	case opWrite:
		written, code := c.handler.Write(impatient, (*fuse.WriteIn)(in), request[inBytes:])
		if !code.Ok() {
			return 0, code
		}
		*(*fuse.WriteOut)(unsafe.Pointer(&body[0])) = fuse.WriteOut{Size: written}
		return int(unsafe.Sizeof(fuse.WriteOut{})), fuse.OK
	case opPoll:
		return 0, fuse.ENOSYS
	}
	return 0, mustWait
}

// send fills in a message's header. Sending fails only if the kernel has no more use for it.
func (c *conn) send(p []byte, unique uint64, code fuse.Status) {
	*(*fuse.OutHeader)(unsafe.Pointer(&p[0])) = fuse.OutHeader{Length: uint32(len(p)), Status: -int32(code), Unique: unique}
	_, _ = unix.Write(c.fd, p)
}

func (c *conn) notify(code fuse.Status, words ...uint64) {
	words = append(make([]uint64, headerBytes/8), words...)
	c.send(unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 8*len(words)), 0, code)
}

// dropPages empties an inode's page cache.
func (c *conn) dropPages(id uint64) { c.notify(fuse.NOTIFY_INVAL_INODE, id, 0, 0) }

func (c *conn) prune(ids []uint64) {
	c.notify(fuse.NOTIFY_PRUNE, append([]uint64{uint64(len(ids)), 0}, ids...)...)
}
