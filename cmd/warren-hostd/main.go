// Command warren-hostd runs a host's sandboxes and serves their volumes.
package main

import (
	"os"

	"github.com/warren-vm/warren/hostd"
)

func main() { os.Exit(hostd.Main()) }
