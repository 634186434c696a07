package storageapi

import "github.com/warren-vm/warren/internal/contract/rpc"

// Shed says that the host is short of memory. The server frees what it keeps only for speed.
const Shed rpc.Method[rpc.Empty, rpc.Empty] = "/volumes/v1/shed"
