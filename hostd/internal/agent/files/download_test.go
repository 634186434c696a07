package files

import "testing"

func TestOnlyAClientThatWantsPlainBytesGetsNoType(t *testing.T) {
	for accepted, want := range map[string]string{"": "image/png", "*/*": "image/png", "application/octet-stream": "application/octet-stream"} {
		if got := contentType("/a.png", accepted); got != want {
			t.Errorf("for %q: got %s, want %s", accepted, got, want)
		}
	}
}
