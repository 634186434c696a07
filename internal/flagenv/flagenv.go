// Package flagenv gives every flag an environment variable: --foo-bar has WARREN_FOO_BAR.
//
// Shells, systemd and Docker each read environment files in their own way, and some pass on
// quotes, carriage returns or a byte-order mark. This package takes those off again.
package flagenv

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/pflag"
)

// Name returns the variable that stands for a flag.
func Name(flag string) string {
	return "WARREN_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

var quotes = [][2]string{{`"`, `"`}, {"'", "'"}, {"“", "”"}, {"‘", "’"}}

// Clean returns a setting without the white space, byte-order mark and pair of quotes around it.
func Clean(value string) string {
	value = trim(value)
	for _, q := range quotes {
		if rest, ok := strings.CutPrefix(value, q[0]); ok && strings.HasSuffix(rest, q[1]) {
			return trim(strings.TrimSuffix(rest, q[1]))
		}
	}
	return value
}

func trim(s string) string {
	return strings.TrimFunc(s, func(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' })
}

func cleanName(name string) string { return trim(strings.TrimPrefix(trim(name), "export ")) }

// Lookup returns the clean value of a flag's variable.
func Lookup(flag string) string { return lookup(Name(flag)) }

func lookup(name string) string {
	if value, ok := os.LookupEnv(name); ok {
		return Clean(value)
	}
	for _, pair := range os.Environ() {
		if written, value, _ := strings.Cut(pair, "="); cleanName(written) == name {
			return Clean(value)
		}
	}
	return ""
}

// Apply fills each flag that the command line did not set from its variable. An empty variable
// counts as unset, and --help and --version have none. It also cleans this process's AWS_*
// variables, which come from the same files and which the AWS SDK reads by itself.
func Apply(flags *pflag.FlagSet) error {
	var errs []error
	for _, pair := range os.Environ() {
		written, _, _ := strings.Cut(pair, "=")
		if name := cleanName(written); strings.HasPrefix(name, "AWS_") {
			errs = append(errs, os.Setenv(name, lookup(name)))
		}
	}
	flags.VisitAll(func(f *pflag.Flag) {
		value := Lookup(f.Name)
		if f.Changed || value == "" || f.Name == "help" || f.Name == "version" {
			return
		}
		err := checkValue(value)
		if err == nil {
			err = flags.Set(f.Name, value)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", Name(f.Name), err))
		}
	})
	return errors.Join(errs...)
}

// checkValue refuses a value that an environment file has garbled. A flag that takes any text, such as
// a directory's name, would otherwise accept it.
func checkValue(value string) error {
	switch {
	case strings.Contains(value, " #"), strings.Contains(value, "\t#"):
		return errors.New("the value is followed by a comment; put that on a line of its own")
	case strings.ContainsAny(value, "\r\n"):
		return errors.New("the value runs over several lines; check the file's quotes and line endings")
	}
	for _, q := range quotes {
		if strings.HasPrefix(value, q[0]) || strings.HasSuffix(value, q[1]) {
			return errors.New("the value has a quote without a partner")
		}
	}
	return nil
}
