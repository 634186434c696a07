package cli

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
)

// progressTick is also how long work may take before it is worth a line.
const progressTick = 500 * time.Millisecond

// longWork says what the commands that can take long are doing until their first output.
var longWork = map[string]string{
	"warren start":           "Starting the sandbox",
	"warren pause":           "Pausing",
	"warren resume":          "Resuming",
	"warren fork":            "Forking",
	"warren rollback":        "Rolling back",
	"warren delete":          "Deleting",
	"warren snapshot create": "Capturing and storing",
	"warren cluster verify":  "Reading the store",
	"warren cluster collect": "Collecting",
}

// working shows what is being done, for how long and, unless it is nil, a count of bytes, on one
// line of a terminal. The line is erased by idle, and so before any other output.
func (a *app) working(what string, bytes *atomic.Int64) {
	a.idle()
	screen := terminal(a.stderr)
	if screen == nil || os.Getenv("TERM") == "dumb" {
		return
	}
	began, stop := time.Now(), make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		tick := time.NewTicker(progressTick)
		defer tick.Stop()
		for shown := false; ; shown = true {
			select {
			case <-stop:
				if shown {
					_, _ = fmt.Fprint(screen, "\r\x1b[K")
				}
				return
			case <-tick.C:
			}
			line := fmt.Sprintf("%s... %v", what, time.Since(began).Truncate(time.Second))
			if bytes != nil {
				line += ", " + humanize.IBytes(uint64(bytes.Load()))
			}
			// A line that wrapped could not be erased.
			_, _ = fmt.Fprintf(screen, "\r%.*s\x1b[K", int(sizeOf(screen).Cols)-1, line)
		}
	})
	a.stopProgress.Store(new(func() { close(stop); wg.Wait() }))
}

func (a *app) idle() {
	if stop := a.stopProgress.Swap(nil); stop != nil {
		(*stop)()
	}
}
