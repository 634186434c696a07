// Package version says which release of Warren a program is.
package version

import "runtime/debug"

// Version is set by release builds, with -ldflags "-X <this package>.Version=1.2.3".
var Version string

// String returns Version, or else the module version that the Go tool recorded, or else "dev".
func String() string {
	if Version != "" {
		return Version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "dev"
}
