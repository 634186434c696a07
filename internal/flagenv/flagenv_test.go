package flagenv_test

import (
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
