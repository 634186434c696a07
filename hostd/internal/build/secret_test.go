package build

import (
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestSecretsAreHiddenHoweverTheOutputIsCut(t *testing.T) {
	hidden := secretLines([]hostrpc.StepMount{{Secret: []byte("pw\n")}, {Secret: []byte("{\r\n  long-token\r\n}\r\n")}, {Secret: []byte("token-2")}, {}})
	const text, want = "a pw\n{ long-token }\ntoken-2 long-tok pw", "a ***\n{ *** }\n*** long-tok ***"
	for size := 1; size <= len(text); size++ {
		var shown strings.Builder
		c := &censor{to: &shown, hidden: hidden}
		for piece := range slices.Chunk([]byte(text), size) {
			_, err := c.Write(piece)
			ensure.NoError(t, err)
		}
		ensure.NoError(t, c.Close())
		if got := shown.String(); got != want {
			t.Errorf("in pieces of %d bytes the output is %q", size, got)
		}
	}
}
