package fusefs

import (
	"slices"
	"testing"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/testkit/ensure"
)

// The kernel is played by sockets, one for each descriptor.
func TestRepliesReachTheDescriptorThatHasTheRequest(t *testing.T) {
	d, f, _ := newDrive(t)
	d.AddDrive("disk", f)
	var ours, kernels []int
	for range 3 {
		ends := ensure.Value(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0))
		t.Cleanup(func() { _, _ = unix.Close(ends[0]), unix.Close(ends[1]) })
		ours, kernels = append(ours, ends[0]), append(kernels, ends[1])
	}
	c := newConn(ours, &handler{RawFileSystem: fuse.NewDefaultRawFileSystem(), FS: d.fs}, &fuse.MountOptions{Name: "test"})
	const opStatFs = 17
	header := func(opcode uint32) fuse.InHeader {
		return fuse.InHeader{Opcode: opcode, Unique: 8, NodeId: d.lookup("disk").id}
	}
	for name, tc := range map[string]struct {
		request []byte
		status  fuse.Status
		want    []int
	}{
		"a read":             {raw(&fuse.ReadIn{InHeader: header(opRead), Size: block}), fuse.OK, []int{1}},
		"one for go-fuse":    {raw(new(header(opStatFs))), fuse.OK, []int{1}},
		"an early interrupt": {raw(&fuse.InterruptIn{InHeader: header(opInterrupt), Unique: 6}), fuse.EAGAIN, []int{0, 1, 2}},
	} {
		c.queues[1].answer(tc.request)
		var got []int
		for i, fd := range kernels {
			reply := make([]byte, headerBytes+block)
			if _, err := unix.Read(fd, reply); err != nil {
				continue
			}
			got = append(got, i)
			if out := (*fuse.OutHeader)(unsafe.Pointer(&reply[0])); out.Unique != 8 || out.Status != -int32(tc.status) {
				t.Errorf("%s: the reply is %+v", name, *out)
			}
		}
		if !slices.Equal(got, tc.want) {
			t.Errorf("%s: the reply went to %v, want %v", name, got, tc.want)
		}
	}
}
