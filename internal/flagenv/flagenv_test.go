package flagenv_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/warren-vm/warren/internal/flagenv"
)

func TestCommandLineBeatsVariableBeatsDefault(t *testing.T) {
	t.Setenv("WARREN_DATA_DIR", "/from/env \r")
	t.Setenv("WARREN_LISTEN", "from-env")
	t.Setenv("WARREN_VMM", "")
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	dir, listen, vmm := flags.String("data-dir", "", ""), flags.String("listen", "", ""), flags.String("vmm", "auto", "")
	if err := flags.Parse([]string{"--listen", "from-flag"}); err != nil {
		t.Fatal(err)
	}
	if err := flagenv.Apply(flags); err != nil {
		t.Fatal(err)
	}
	if *dir != "/from/env" || *listen != "from-flag" || *vmm != "auto" {
		t.Errorf("got %q, %q, %q", *dir, *listen, *vmm)
	}
}

func TestBadValueNamesItsVariable(t *testing.T) {
	t.Setenv("WARREN_SPARE_SLOTS", "many")
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	flags.Int("spare-slots", 1, "")
	if err := flagenv.Apply(flags); err == nil || !strings.Contains(err.Error(), "WARREN_SPARE_SLOTS") {
		t.Errorf("got %v", err)
	}
}

func TestWhatEnvironmentFilesLeaveBehindIsTakenOff(t *testing.T) {
	for _, line := range []string{
		"%s=/a b\r", "%s=/a b  ", `%s="/a b"`, "%s='/a b' \r", "%s=“/a b”", "\ufeff%s=/a b", "%s = /a b", "export %s=/a b", "%s=/a b\u00a0",
	} {
		t.Run(line, func(t *testing.T) {
			for _, variable := range []string{"WARREN_SOME_DIR", "AWS_SOME_DIR"} {
				t.Setenv(variable, "") // so that it is put back
				if err := os.Unsetenv(variable); err != nil {
					t.Fatal(err)
				}
				name, value, _ := strings.Cut(fmt.Sprintf(line, variable), "=")
				t.Setenv(name, value)
			}
			flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
			dir := flags.String("some-dir", "", "")
			if err := flagenv.Apply(flags); err != nil || *dir != "/a b" || os.Getenv("AWS_SOME_DIR") != "/a b" {
				t.Errorf("got %q, %q, %v", *dir, os.Getenv("AWS_SOME_DIR"), err)
			}
		})
	}
}

func TestDoubtfulValuesAreRefused(t *testing.T) {
	for value, cause := range map[string]string{`"/data`: "quote", "/data # the big disk": "comment", "/data\rWARREN_VMM=qemu": "line endings"} {
		t.Setenv("WARREN_DATA_DIR", value)
		flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
		flags.String("data-dir", "", "")
		if err := flagenv.Apply(flags); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q: got %v, want %q", value, err, cause)
		}
	}
}
