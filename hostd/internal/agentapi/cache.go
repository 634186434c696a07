package agentapi

import "github.com/warren-vm/warren/internal/contract/rpc"

// DropCache frees the guest's page cache, but for what programs have mapped. The balloon then
// reports those pages to the host, as it does all free ones.
const DropCache rpc.Method[rpc.Empty, rpc.Empty] = "/warren/v1/drop-cache"
