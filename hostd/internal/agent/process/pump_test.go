package process

import (
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestOutputThatWaitsInBothPipesKeepsItsOrder(t *testing.T) {
	null := ensure.Value(os.Open(os.DevNull))
	defer null.Close()
	for _, order := range [][]kind{{stdout, stderr}, {stderr, stdout}} {
		s, err := openStdio(envd.StartRequest{}, account.User{}, null)
		ensure.NoError(t, err)
		for _, k := range order {
			ensure.Value(unix.Write(int(s.childFDs[1+k]), []byte("x")))
		}
		s.closeChildSide()
		var got []kind
		s.pump(func(k kind, _ []byte) { got = append(got, k) })
		if s.close(); !slices.Equal(got, order) {
			t.Errorf("written as %v, and read as %v", order, got)
		}
	}
}
