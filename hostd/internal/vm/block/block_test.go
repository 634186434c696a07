package block

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAMeasurementIsRememberedForOneKernelAndRelease(t *testing.T) {
	path, measurements := filepath.Join(t.TempDir(), recordFile), 0.0
	want := func(when string, ratio float64) {
		t.Helper()
		got, err := remembered(path, func() (float64, error) { measurements++; return measurements, nil })
		if err != nil || got != ratio {
			t.Fatalf("%s: got measurement %v, want %v: %v", when, got, ratio, err)
		}
	}
	want("at first", 1)
	for _, change := range [][2]string{{`"kernel":"`, `"kernel":"0`}, {`"warren":"`, `"warren":"0`}, {`"version":`, `"version":9`}, {`}`, ``}} {
		want("with no change", measurements)
		ensure.NoError(t, os.WriteFile(path, bytes.Replace(ensure.Value(os.ReadFile(path)), []byte(change[0]), []byte(change[1]), 1), 0o600))
		want("after a change of "+change[0], measurements+1)
	}
}
