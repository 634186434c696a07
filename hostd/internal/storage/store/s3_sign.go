package store

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

// portableSigner is the SDK's signer, without the habits that only Amazon is sure to accept.
type portableSigner struct{ sdk s3.HTTPSignerV4 }

// SignHTTP implements s3.HTTPSignerV4.
func (s portableSigner) SignHTTP(ctx context.Context, key aws.Credentials, r *http.Request, payloadHash, service, region string,
	now time.Time, options ...func(*v4.SignerOptions),
) error {
	// The SDK names the operation in the query. No server needs that, and some refuse a parameter that they do not know.
	if query := r.URL.Query(); query.Has("x-id") {
		query.Del("x-id")
		r.URL.RawQuery = query.Encode()
	}
	if r.Header.Get(googleCondition.header) != "" {
		signForGoogle(key, r, payloadHash, now)
		return nil
	}
	// Google's front end changes this header before the signature is checked, so it is sent unsigned.
	r.Header.Del("Accept-Encoding")
	defer r.Header.Set("Accept-Encoding", "identity")
	return s.sdk.SignHTTP(ctx, key, r, payloadHash, service, region, now, options...)
}

// signForGoogle signs a request that has no query with Google's variant of Signature Version 4, which takes the same key.
// Google refuses its own condition beside the x-amz- headers that Amazon's variant needs.
func signForGoogle(key aws.Credentials, r *http.Request, payloadHash string, now time.Time) {
	const algorithm = "GOOG4-HMAC-SHA256"
	stamp := now.UTC().Format("20060102T150405Z")
	r.Header.Set("X-Goog-Date", stamp)
	r.Header.Set("X-Goog-Content-Sha256", payloadHash)
	var names []string
	for name := range r.Header {
		if name = strings.ToLower(name); strings.HasPrefix(name, "x-amz-") {
			r.Header.Del(name)
		} else if strings.HasPrefix(name, "x-goog-") {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	lines := []string{r.Method, r.URL.EscapedPath(), "", "host:" + cmp.Or(r.Host, r.URL.Host)}
	for _, name := range names {
		lines = append(lines, name+":"+r.Header.Get(name))
	}
	signed := "host;" + strings.Join(names, ";")
	request := sha256.Sum256([]byte(strings.Join(append(lines, "", signed, payloadHash), "\n")))

	// Each part of the scope derives the next key, and the last key signs.
	parts := []string{stamp[:8], "auto", "storage", "goog4_request"}
	scope := strings.Join(parts, "/")
	sum := []byte("GOOG4" + key.SecretAccessKey)
	for _, text := range append(parts, fmt.Sprintf("%s\n%s\n%s\n%x", algorithm, stamp, scope, request)) {
		mac := hmac.New(sha256.New, sum)
		mac.Write([]byte(text))
		sum = mac.Sum(nil)
	}
	r.Header.Set("Authorization", fmt.Sprintf("%s Credential=%s/%s, SignedHeaders=%s, Signature=%x", algorithm, key.AccessKeyID, scope, signed, sum))
}
