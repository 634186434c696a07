package image

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const unmountTimeout = time.Minute

// withMount calls f with the root of the ext4 file system in a file, and returns what it then holds.
// On success all is written and the file system is cleanly unmounted.
//
// The mount is in an anonymous namespace of its own, and both it and the loop device go with their
// last descriptor. So no other process sees them, and a crash leaves neither behind.
func withMount(path string, f func(root *os.File) error) (used usage, err error) {
	loop, err := attachLoop(path)
	if err != nil {
		return used, fmt.Errorf("attach a loop device, which converting images needs: %w", err)
	}
	defer loop.Close()
	root, err := mount(loop.Name())
	if err != nil {
		return used, fmt.Errorf("mount %s: %w", loop.Name(), err)
	}
	if err = f(root); err == nil {
		used, err = flush(root)
	}
	root.Close()
	if unmountErr := awaitUnmount(loop.Name()); err == nil {
		err = unmountErr
	}
	if err == nil {
		err = loop.Sync()
	}
	return used, err
}

func attachLoop(path string) (*os.File, error) {
	backing, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer backing.Close()
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	config := unix.LoopConfig{Fd: uint32(backing.Fd()), Size: blockBytes, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	// Another process can take the free device first.
	for range 1000 {
		var n int
		if n, err = unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE); err != nil {
			return nil, err
		}
		var loop *os.File
		if loop, err = os.OpenFile(fmt.Sprintf("/dev/loop%d", n), os.O_RDWR, 0); err == nil {
			if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
				return loop, nil
			}
			loop.Close()
		}
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return nil, err
}

func mount(device string) (*os.File, error) {
	fs, err := unix.Fsopen("ext4", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fs)
	// A failed conversion is thrown away, so the journal would only put a second copy of the
	// metadata into the layer.
	err = errors.Join(unix.FsconfigSetString(fs, "source", device), unix.FsconfigSetString(fs, "errors", "remount-ro"),
		unix.FsconfigSetFlag(fs, "noload"), unix.FsconfigSetFlag(fs, "noinit_itable"))
	if err == nil {
		err = unix.FsconfigCreate(fs)
	}
	if err != nil {
		return nil, err
	}
	tree, err := unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NOEXEC|unix.MOUNT_ATTR_NOATIME)
	if err != nil {
		return nil, err
	}
	defer unix.Close(tree)
	root, err := unix.Openat(tree, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(root), device), nil
}

// flush reports any write that has failed, which unmounting does not.
func flush(root *os.File) (usage, error) {
	if err := unix.Syncfs(int(root.Fd())); err != nil {
		return usage{}, fmt.Errorf("write the file system: %w", err)
	}
	var s unix.Statfs_t
	if err := unix.Fstatfs(int(root.Fd()), &s); err != nil {
		return usage{}, err
	}
	if s.Flags&unix.ST_RDONLY != 0 {
		return usage{}, errors.New("the kernel found an error in the file system")
	}
	return usage{Bytes: int64(s.Blocks-s.Bfree) * blockBytes, Files: int64(s.Files - s.Ffree)}, nil
}

// awaitUnmount returns once no file system claims the device. That is at once, unless a child
// process had a copy of a descriptor between its fork and its exec.
func awaitUnmount(device string) error {
	for deadline := time.Now().Add(unmountTimeout); ; time.Sleep(time.Millisecond) {
		f, err := os.OpenFile(device, os.O_RDONLY|os.O_EXCL, 0)
		if err == nil {
			return f.Close()
		}
		if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return fmt.Errorf("unmount: %w", err)
		}
	}
}
