package volumeapi

import (
	"context"
	"net"
	"net/http"
	"os"
	"strconv"

	"github.com/warren-vm/warren/internal/rpc"
)

// NewClient returns a client of the volume server that runs, or will run, in dataDir.
func NewClient(dataDir string) rpc.Client {
	dial := func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
		err = withSocketPath(dataDir, func(path string) error {
			conn, err = new(net.Dialer).DialContext(ctx, "unix", path)
			return err
		})
		return conn, err
	}
	transport := &http.Transport{DialContext: dial, MaxIdleConnsPerHost: 64, DisableCompression: true}
	return rpc.Client{HTTP: &http.Client{Transport: transport}, Base: "http://volumes"}
}

// Listen binds the server's socket. Closing the listener leaves the socket's file in place.
func Listen(dataDir string) (ln *net.UnixListener, err error) {
	err = withSocketPath(dataDir, func(path string) error {
		if ln, err = net.ListenUnix("unix", &net.UnixAddr{Name: path}); err != nil {
			return err
		}
		ln.SetUnlinkOnClose(false) // the path is about to mean something else
		if err := os.Chmod(path, 0o600); err != nil {
			_ = ln.Close()
			return err
		}
		return nil
	})
	return ln, err
}

// withSocketPath gives f a name for the socket that fits the kernel's 108 bytes, however long
// dataDir is.
func withSocketPath(dataDir string, f func(path string) error) error {
	dir, err := os.Open(dataDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return f("/proc/self/fd/" + strconv.Itoa(int(dir.Fd())) + "/" + SocketName)
}
