// Command warren-hostd runs a host's sandboxes, and the storage server that serves their drives and memory.
package main

import (
	"os"

	"github.com/warren-vm/warren/hostd"
)

func main() { os.Exit(hostd.Main()) }
