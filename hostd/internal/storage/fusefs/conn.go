package fusefs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

const (
	opRead      = 15
	opWrite     = 16
	opInterrupt = 36
	opPoll      = 40

	ioctlClone = 0x8004e500 // FUSE_DEV_IOC_CLONE

	coresPerQueue = 4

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
	queues  []*queue
	handler *handler
	rest    *fuse.ProtocolServer
	options *fuse.MountOptions
	readers sync.WaitGroup
}

// queue is one descriptor of the connection, and its readers. A new request goes to whichever reader
// is idle. The kernel then keeps it under that descriptor's own lock, and takes its reply only there.
type queue struct {
	*conn
	fd      int
	read    func() // readRequests, bound once so that starting a reader does not allocate
	maxIdle int32
	idle    atomic.Int32 // readers that wait for a request
	_       cpu.CacheLinePad
}

// newConn keeps up to one reader idle for each core.
func newConn(fds []int, h *handler, options *fuse.MountOptions) *conn {
	c := &conn{handler: h, rest: fuse.NewProtocolServer(h, options), options: options}
	for _, fd := range fds {
		q := &queue{conn: c, fd: fd, maxIdle: int32(max(2, runtime.GOMAXPROCS(0)/len(fds)))}
		q.read = q.readRequests
		c.queues = append(c.queues, q)
	}
	return c
}

// mount allows devices, of which the file system has only those that AddDevice makes.
func mount(path string, h *handler, options *fuse.MountOptions) (_ *conn, err error) {
	fds, err := openDevices((runtime.GOMAXPROCS(0) + coresPerQueue - 1) / coresPerQueue)
	c := newConn(fds, h, options)
	defer func() {
		if err != nil {
			err = errors.Join(err, c.close())
		}
	}()
	if err != nil {
		return nil, err
	}
	first := c.queues[0]
	data := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,max_read=%d,default_permissions,allow_other", first.fd, unix.S_IFDIR, options.MaxWrite)
	if err := unix.Mount("warren", path, "fuse.warren", unix.MS_NOSUID, data); err != nil {
		return nil, err
	}
	for _, q := range c.queues[1:] {
		if err := unix.IoctlSetPointerInt(q.fd, ioctlClone, first.fd); err != nil {
			return nil, fmt.Errorf("add a descriptor to the connection: %w", err)
		}
	}
	greeting := messages.Get().(*message)
	defer messages.Put(greeting)
	request, err := first.receive(greeting)
	if err != nil {
		return nil, err
	}
	first.answer(request)
	return c, nil
}

// openDevices opens /dev/fuse count times. With an error it returns the descriptors that it has opened.
func openDevices(count int) (fds []int, _ error) {
	for range count {
		fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return fds, &os.PathError{Op: "open", Path: "/dev/fuse", Err: err}
		}
		fds = append(fds, fd)
	}
	return fds, nil
}

// serve returns once the kernel has ended the connection, and no request is in progress.
func (c *conn) serve() {
	for _, q := range c.queues {
		q.startReader()
	}
	c.readers.Wait()
}

func (c *conn) close() (err error) {
	for _, q := range c.queues {
		err = errors.Join(err, unix.Close(q.fd))
	}
	return err
}

func (q *queue) startReader() {
	q.idle.Add(1)
	q.readers.Add(1)
	go q.read()
}

// readRequests reads and answers requests. It keeps another reader idle meanwhile, since any request can block.
func (q *queue) readRequests() {
	defer q.readers.Done()
	m := messages.Get().(*message)
	defer messages.Put(m)
	for {
		request, err := q.receive(m)
		if err != nil {
			if !errors.Is(err, unix.ENODEV) {
				q.options.Logger.Printf("Cannot read a FUSE request: %v", err)
			}
			return
		}
		if q.idle.Add(-1) == 0 {
			q.startReader()
		}
		q.answer(request)
		if !q.stay() {
			return
		}
	}
}

// stay counts a reader as idle again. It reports false, and the reader ends, if enough are idle.
func (q *queue) stay() bool {
	for idle := q.idle.Load(); idle < q.maxIdle; idle = q.idle.Load() {
		if q.idle.CompareAndSwap(idle, idle+1) {
			return true
		}
	}
	return false
}

func (q *queue) receive(m *message) ([]byte, error) {
	for {
		p := m[dataStart-inBytes:]
		if n, err := unix.Read(q.fd, p); err == nil {
			return p[:n], nil
		} else if !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ENOENT) {
			return nil, err
		}
	}
}

func (q *queue) answer(request []byte) {
	m := messages.Get().(*message)
	defer messages.Put(m)
	reply := m[dataStart-headerBytes:]
	header := (*fuse.InHeader)(unsafe.Pointer(&request[0]))
	if n, code := q.answerNow(request, reply[headerBytes:]); code != mustWait {
		q.send(reply[:headerBytes+n], header.Unique, code)
		return
	}
	n, _ := q.rest.HandleRequest([][]byte{request}, [][]byte{reply})
	switch {
	case n == 0:
	case header.Opcode == opInterrupt:
		// An interrupt that overtook its request has the reply "send it again". Only the request's
		// descriptor takes that, and any of them can have it.
		for _, other := range q.queues {
			_, _ = unix.Write(other.fd, reply[:n])
		}
	default:
		_, _ = unix.Write(q.fd, reply[:n])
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
		data, code := c.handler.readInto(noWait, (*fuse.ReadIn)(in), body)
		return len(data), code
	case opWrite:
		written, code := c.handler.Write(noWait, (*fuse.WriteIn)(in), request[inBytes:])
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

// send fills in a message's header and sends it. That fails only if the kernel no longer wants the reply.
func (q *queue) send(p []byte, unique uint64, code fuse.Status) {
	*(*fuse.OutHeader)(unsafe.Pointer(&p[0])) = fuse.OutHeader{Length: uint32(len(p)), Status: -int32(code), Unique: unique}
	_, _ = unix.Write(q.fd, p)
}

func (c *conn) notify(code fuse.Status, words ...uint64) {
	words = append(make([]uint64, headerBytes/8), words...)
	c.queues[0].send(unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 8*len(words)), 0, code)
}

// dropPages empties an inode's page cache.
func (c *conn) dropPages(id uint64) { c.notify(fuse.NOTIFY_INVAL_INODE, id, 0, 0) }

func (c *conn) prune(ids []uint64) {
	c.notify(fuse.NOTIFY_PRUNE, append([]uint64{uint64(len(ids)), 0}, ids...)...)
}
