package monitor

import (
	"fmt"
	"io"
	"log/slog"

	"github.com/spf13/pflag"
)

// LogFlags adds --log-format and --log-level, and returns what makes the logger once they are parsed.
func LogFlags(flags *pflag.FlagSet) func(io.Writer) (*slog.Logger, error) {
	format := flags.String("log-format", "text", "text or json")
	levelName := flags.String("log-level", "info", "debug, info, warn or error")
	return func(w io.Writer) (*slog.Logger, error) {
		var level slog.Level
		if level.UnmarshalText([]byte(*levelName)) != nil {
			return nil, fmt.Errorf("--log-level is %q, and must be debug, info, warn or error", *levelName)
		}
		switch options := (&slog.HandlerOptions{Level: level}); *format {
		case "text":
			return slog.New(slog.NewTextHandler(w, options)), nil
		case "json":
			return slog.New(slog.NewJSONHandler(w, options)), nil
		}
		return nil, fmt.Errorf("--log-format is %q, and must be text or json", *format)
	}
}
