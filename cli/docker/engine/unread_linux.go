package engine

import (
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// awaitRead waits a while for the peer of a Unix socket to read all that was written. The kernel
// has no event for that, and the first look almost always finds it done.
func awaitRead(conn net.Conn) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return
	}
	for pause := 50 * time.Microsecond; pause < time.Second; pause *= 2 {
		var unread int
		if raw.Control(func(fd uintptr) { unread, err = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) }) != nil || err != nil || unread == 0 {
			return
		}
		time.Sleep(pause)
	}
}
