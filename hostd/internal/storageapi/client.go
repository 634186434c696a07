package storageapi

import (
	"net/http"
	"path/filepath"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/unixsocket"
)

// NewClient returns a client of the volume server that runs, or will run, in dataDir.
func NewClient(dataDir string) rpc.Client {
	return rpc.Client{HTTP: &http.Client{Transport: unixsocket.Transport(filepath.Join(dataDir, SocketName))}, Base: "http://volumes"}
}
