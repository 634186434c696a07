package cli_test

import (
	"net/http"
	"testing"
)

func TestDiffShowsEachPathOnOneLineAndFailsIfTheListIsCut(t *testing.T) {
	answer(t, http.StatusOK, `{"truncated":true,"changes":[
		{"path":"/é b","change":"added","type":"directory"},
		{"path":"/a\nD /etc\u001b","change":"changed","type":"file"},
		{"path":"/a\\n","change":"changed","type":"file"},
		{"path":"/\ufffd","raw_path":"L/8=","change":"deleted","type":"file"}]}`)
	o := warren(t, "", "diff", "s1")
	o.wantFailure(t, 1, "--path")
	if want := "A /é b/\n" + `C "/a\nD /etc\x1b"` + "\n" + `C "/a\\n"` + "\n" + `D "/\xff"` + "\n"; o.stdout != want {
		t.Errorf("got\n%swant\n%s", o.stdout, want)
	}
	warren(t, "", "diff", "s1", "").wantFailure(t, 1, "empty")
}
