// Package flagenv gives every flag an environment variable: --foo-bar has WARREN_FOO_BAR.
package flagenv

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// Name returns the variable that stands for a flag.
func Name(flag string) string {
	return "WARREN_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// Lookup returns the value of a flag's variable, without the white space and carriage returns
// that environment files leave around it.
func Lookup(flag string) string {
	return strings.TrimSpace(os.Getenv(Name(flag)))
}

// Apply fills each flag that the command line did not set from its variable. An empty variable
// counts as unset, and --help and --version have none.
func Apply(flags *pflag.FlagSet) error {
	var errs []error
	flags.VisitAll(func(f *pflag.Flag) {
		value := Lookup(f.Name)
		if f.Changed || value == "" || f.Name == "help" || f.Name == "version" {
			return
		}
		if err := flags.Set(f.Name, value); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", Name(f.Name), err))
		}
	})
	return errors.Join(errs...)
}
