package store

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestProvidersWorkWithoutSettings(t *testing.T) {
	for name, c := range map[string]struct {
		*fake
		address, location string
		misaddressed      int
	}{
		"plain":            {plain(), "store.test/bucket/a b/", " at store.test", 0},
		"Google":           {google(), "google.test/bucket/a b/", " at google.test", 0},
		"Aliyun":           {virtualHosts("SecondLevelDomainForbidden", "x-oss-forbid-overwrite"), "bucket.oss.test/a b/", " at oss.test", 1},
		"Tencent":          {virtualHosts("PathStyleDomainForbidden", "x-cos-forbid-overwrite"), "bucket.oss.test/a b/", " at oss.test", 1},
		"Amazon, redirect": {amazon(true), "bucket.s3.eu-west-1.amazonaws.com/a b/", "", 1},
		"Amazon, message":  {amazon(false), "bucket.s3.eu-west-1.amazonaws.com/a b/", "", 1},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, s := t.Context(), c.open(t, "a b")
			ensure.NoError(t, s.Claim(ctx, "first"), ensure.ErrorOf(s.Identify(ctx)), s.Put(ctx, "layers/a", []byte("data")))
			// Another cluster found no owner a moment ago.
			ensure.NoError(t, s.writeRecord(ctx, OwnerKey, owner{Version: ownerVersion, Cluster: "second"}, s.backend.create))
			ensure.NoError(t, s.CheckOwner(ctx, "first"))
			if got, want := c.keys(), []string{"a b/identity.json", "a b/layers/a", "a b/owner.json"}; !slices.Equal(got, want) {
				t.Errorf("the bucket has %q, want %q", got, want)
			}
			if got := s.Status().Location; got != "s3://bucket/a b"+c.location {
				t.Errorf("the location is %q", got)
			}
			if others := slices.DeleteFunc(c.requests, func(r string) bool { return strings.HasPrefix(r, c.address) }); len(others) != c.misaddressed {
				t.Errorf("requests went to %q, want %d outside %s", others, c.misaddressed, c.address)
			}
			wantFailures(t, try(ctx, c.open(t, "trial").backend))
		})
	}
}

func TestANewStoreThatIgnoresTheConditionIsRefused(t *testing.T) {
	for name, f := range map[string]*fake{
		"plain":                  {endpoint: "https://store.test"},
		"Aliyun with versioning": virtualHosts("SecondLevelDomainForbidden", ""),
	} {
		t.Run(name, func(t *testing.T) {
			ctx, s := t.Context(), f.open(t, "")
			ensure.Error(t, s.Claim(ctx, "cluster"), rpc.Conflict, "the server ignores")
			if left := f.keys(); len(left) > 0 {
				t.Errorf("the bucket has %q", left)
			}
			// The first release claimed such stores, and gave them no identity.
			f.objects[OwnerKey] = []byte(`{"version":1,"cluster":"cluster"}`)
			ensure.NoError(t, s.Claim(ctx, "cluster"), ensure.ErrorOf(s.Identify(ctx)))
		})
	}
}

func TestAServerThatAdmitsToHavingNoConditionsIsUsed(t *testing.T) {
	f := &fake{endpoint: "https://store.test", front: unconditional}
	ensure.NoError(t, f.open(t, "").Claim(t.Context(), "cluster"))
}

func TestARefusalThatIsCutOffStillCounts(t *testing.T) {
	f := plain()
	f.front = func(w http.ResponseWriter, r *http.Request) bool {
		if _, exists := f.objects[strings.TrimPrefix(r.URL.Path, "/bucket/")]; !exists || r.Header.Get("If-None-Match") == "" {
			return false
		}
		w.Header().Set("Content-Length", "100")
		w.WriteHeader(http.StatusPreconditionFailed)
		_, _ = w.Write([]byte("<Error><Co"))
		return true
	}
	ctx, s := t.Context(), f.open(t, "")
	ensure.NoError(t, s.Claim(ctx, "first"))
	ensure.NoError(t, s.writeRecord(ctx, OwnerKey, owner{Version: ownerVersion, Cluster: "second"}, s.backend.create))
	ensure.NoError(t, s.CheckOwner(ctx, "first"))
}

func TestAServerThatNeverAcceptsAnAddressIsNotAskedForever(t *testing.T) {
	f := plain()
	f.front = func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("x-amz-bucket-region", fmt.Sprint("region-", len(f.requests)))
		return refuse(w, http.StatusMovedPermanently, "PermanentRedirect", "")
	}
	ensure.Error(t, f.open(t, "").Claim(t.Context(), "cluster"), rpc.Unavailable, "PermanentRedirect")
}

func TestAWholeObjectIsNotTakenForARange(t *testing.T) {
	ctx, s := t.Context(), plain().open(t, "")
	ensure.NoError(t, s.Put(ctx, "layers/a", []byte("data")))
	if err := s.ReadAt(ctx, "layers/a", make([]byte, 4), 2); !errors.Is(err, errLength) {
		t.Errorf("got %v", err)
	}
}

func TestAListingIsWholeOrFails(t *testing.T) {
	f := plain()
	s := f.open(t, "")
	for i := range 1500 {
		f.objects[fmt.Sprint("layers/", i)] = nil
	}
	if got := ensure.Value(s.List(t.Context(), "layers/")); len(got) != 1500 || len(f.requests) != 2 {
		t.Errorf("listed %d objects in %d requests", len(got), len(f.requests))
	}
	f.noTokens = true
	ensure.Error(t, ensure.ErrorOf(s.List(t.Context(), "layers/")), rpc.Unavailable, "cut a listing short")
}

// The signature is the one that `curl --aws-sigv4 goog:goog:auto:storage` made for this request.
func TestGooglesSignatureAgreesWithCurl(t *testing.T) {
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPut, "http://store.test/bucket/a%20b/owner.json", nil)
	r.Header.Set("X-Goog-If-Generation-Match", "0")
	signForGoogle(fakeKey, r, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855", time.Date(2026, 12, 31, 10, 40, 17, 0, time.UTC))
	const want = "GOOG4-HMAC-SHA256 Credential=GOOGKEY/20261231/auto/storage/goog4_request, " +
		"SignedHeaders=host;x-goog-content-sha256;x-goog-date;x-goog-if-generation-match, " +
		"Signature=ed84edeb41ca8bfb24f1ab9b4443b296a535c8ed1ac260f8f42447249e23a638"
	if got := r.Header.Get("Authorization"); got != want {
		t.Errorf("got %s", got)
	}
}
