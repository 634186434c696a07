package storageapi

import (
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// DescribeStore looks at the store now. If Configure has failed, it returns that error. It returns
// NotFound before the first Configure.
const DescribeStore rpc.Method[rpc.Empty, hostrpc.StoreStatus] = "/volumes/v1/describe-store"
