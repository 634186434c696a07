package envd_test

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"testing/iotest"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// FuzzFrameReader checks that the frames read are exactly the input, up to a fault that is reported.
func FuzzFrameReader(f *testing.F) {
	f.Add(envd.AppendFrame(envd.AppendFrame(nil, 0, []byte(`{"a":1}`)), envd.FlagEnd, nil))
	f.Add([]byte("\x00\xff\xff\xff\xff"))
	f.Add([]byte("\x00\x00\x00\x00\x02"))
	f.Add([]byte("\x01\x00\x00\x00\x00"))
	f.Add([]byte("\x00\x00"))
	f.Fuzz(func(t *testing.T, input []byte) {
		const limit = 64
		frames := envd.FrameReader{R: iotest.OneByteReader(bytes.NewReader(input)), MaxBytes: limit}
		var seen []byte
		for {
			flags, payload, err := frames.Next()
			if err != nil {
				if errors.Is(err, io.EOF) != bytes.Equal(seen, input) || !bytes.HasPrefix(input, seen) {
					t.Fatalf("read %q of %q, then %v", seen, input, err)
				}
				return
			}
			if len(payload) > limit {
				t.Fatalf("a payload of %d bytes passed the limit", len(payload))
			}
			seen = envd.AppendFrame(seen, flags, payload)
		}
	})
}
