package docker

import (
	"slices"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// linuxSignals has the guest's names in the order of their numbers, from 1. The endpoint's own system may differ.
var linuxSignals = strings.Fields(`HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT
	CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS`)

var signalAliases = map[string]string{"IOT": "ABRT", "CLD": "CHLD", "POLL": "IO", "RTMIN": "RTMIN+0", "RTMAX": "RTMAX-0"}

const firstRealtimeSignal, lastSignal = 34, 64

// parseSignal reads a number, or a name with or without "SIG". Empty text gives the fallback.
func parseSignal(text string, fallback envd.Signal) (envd.Signal, error) {
	if text == "" {
		return fallback, nil
	}
	name := strings.TrimPrefix(strings.ToUpper(text), "SIG")
	if alias, ok := signalAliases[name]; ok {
		name = alias
	}
	number := slices.Index(linuxSignals, name) + 1
	for prefix, base := range map[string]int{"": 0, "RTMIN": firstRealtimeSignal, "RTMAX": lastSignal} {
		rest, ok := strings.CutPrefix(name, prefix)
		if offset, err := strconv.Atoi(rest); ok && err == nil && (base == 0 || base+offset >= firstRealtimeSignal) {
			number = base + offset
		}
	}
	if number < 1 || number > lastSignal {
		return 0, engine.Invalid("invalid signal: %.100s", text)
	}
	return envd.Signal(number), nil
}
