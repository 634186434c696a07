package platform

import (
	"log/slog"
	"os"
	"strconv"

	"github.com/warren-vm/warren/hostd/internal/setup/hostcheck"
)

// RaiseLimits raises each of the machine's settings that is too low, and lowers none. It only warns
// of one that it cannot change, as in a container, since most sandboxes never reach it. dir is
// hostcheck.SysctlDir except in tests.
func RaiseLimits(dir string, limits []hostcheck.Limit, logger *slog.Logger) {
	for _, l := range limits {
		value, enough, err := l.Read(dir)
		if enough {
			continue
		}
		if err == nil {
			err = l.Writable(dir)
		}
		if err == nil {
			err = os.WriteFile(l.Path(dir), strconv.AppendInt(nil, l.Least, 10), 0o600)
		}
		if err != nil {
			logger.Warn("cannot raise "+l.Name+", so "+l.Harm, "error", err, "fix", l.Fix())
		} else {
			logger.Info("raised "+l.Name, "from", value, "to", l.Least)
		}
	}
}
