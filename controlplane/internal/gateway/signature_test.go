package gateway

import (
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
)

func filesRequest(method, query string) *http.Request {
	return &http.Request{Method: method, URL: &url.URL{Path: filesPath, RawQuery: query}}
}

func TestSignatureOfThePublishedSDKIsAccepted(t *testing.T) {
	// From get_signature("/home/user/a b.txt", "read", "user", "token") in E2B's Python SDK.
	query := "path=%2Fhome%2Fuser%2Fa+b.txt&username=user&signature=v1_8rGUb%2B9hyeZdt4AqnXQbDTq40oi9lJNYLxjHxc%2FvPFM"
	if s, err := parseSigned(filesRequest(http.MethodGet, query)); err != nil || !s.by("token") {
		t.Errorf("it was refused (error: %v)", err)
	}
}

// FuzzSignature checks that a signature admits what was signed, and that whatever else a client
// adds to the URL, it admits nothing more.
func FuzzSignature(f *testing.F) {
	f.Add("/home/user/a", "user", "token", int64(0), "")
	f.Add("", "", "t", int64(1700000000), "path=b")
	f.Add("a:read:b", "", "t", int64(-1), "username=root")
	f.Add("é +%", "root", "t", int64(0), "signature_expiration=9")
	f.Add("a", "", "t", int64(5), "signature=v1_&%zz;x")
	f.Fuzz(func(t *testing.T, path, user, token string, expiry int64, extra string) {
		fields := []string{path, "read", user, token}
		query := url.Values{"path": {path}, "username": {user}}
		if expiry != 0 {
			fields = append(fields, strconv.FormatInt(expiry, 10))
			query.Set("signature_expiration", fields[4])
		}
		query.Set(querySignature, sign(fields...))
		admits := func(method, query, token string) bool {
			s, err := parseSigned(filesRequest(method, query))
			return err == nil && s.by(token)
		}

		valid := token != "" && !strings.Contains(user, ":") && len(path)+len(user) < maxSignedBytes-32
		if valid && !admits(http.MethodGet, query.Encode(), token) {
			t.Error("a correct signature was refused")
		}
		if admits(http.MethodGet, query.Encode(), token+"x") || admits(http.MethodPost, query.Encode(), token) {
			t.Error("it admits another token or operation")
		}
		for _, altered := range []string{extra + "&" + query.Encode(), query.Encode() + "&" + extra} {
			got, _ := url.ParseQuery(altered)
			if !valid || got.Get(querySignature) != query.Get(querySignature) || !admits(http.MethodGet, altered, token) {
				continue
			}
			for _, name := range []string{"path", "username", "signature_expiration"} {
				if got.Get(name) != query.Get(name) {
					t.Errorf("it admits %s=%q, but %q was signed", name, got.Get(name), query.Get(name))
				}
			}
		}
	})
}
