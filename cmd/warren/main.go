// Command warren is Warren's command line, and its control plane.
package main

import (
	"context"
	"os"

	"github.com/warren-vm/warren/cli"
)

func main() {
	os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
