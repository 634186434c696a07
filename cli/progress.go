package cli

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
)

// progressTick is the time between updates of the line of progress. Work that ends sooner shows none.
const progressTick = 500 * time.Millisecond

// progressLabels says what the commands that can take long are doing until their first output.
var progressLabels = map[string]string{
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

// showProgress keeps one line on a terminal up to date with what is being done, the time so far, and
// bytes unless that is nil. clearProgress erases the line, and all other output calls that first.
func (c *console) showProgress(what string, bytes *atomic.Int64) {
	c.clearProgress()
	screen := terminal(c.stderr)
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
	c.stopProgress.Store(new(func() { close(stop); wg.Wait() }))
}

func (c *console) clearProgress() {
	if stop := c.stopProgress.Swap(nil); stop != nil {
		(*stop)()
	}
}
