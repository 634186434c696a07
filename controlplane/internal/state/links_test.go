package state

import "testing"

func TestACaptureWithoutRecordedLinksMayNeedAnyRegistry(t *testing.T) {
	for _, l := range []Links{"", NoLinks.Plus(""), Links("a.example").Plus(""), Links("").Plus("a.example")} {
		if !l.MayRead("b.example") {
			t.Errorf("%q rules out a registry", l)
		}
	}
}
