// Command server is the storage server alone, which tests build with crash points.
package main

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/storage"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := storage.Run(ctx, storage.Config{DataDir: os.Args[1]}); err != nil {
		log.Fatal(err)
	}
}
