package store

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"encoding/base64"
	"encoding/xml"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

// fake is an S3 server with one bucket, named bucket, and some provider's habits.
type fake struct {
	// endpoint is the value of AWS_ENDPOINT_URL.
	endpoint string
	// front sees each request first, and may change it. It reports whether it has answered.
	front func(w http.ResponseWriter, r *http.Request) bool
	// condition is the one that the server honours.
	condition condition
	// noTokens leaves the continuation token out of listings.
	noTokens bool
	// busyKey is left out of the first batch of deletes that has it.
	busyKey string

	mu       sync.Mutex
	objects  map[string][]byte
	requests []string // each one's host and path
}

func refuse(w http.ResponseWriter, status int, code, message string) bool {
	http.Error(w, fmt.Sprintf("<Error><Code>%s</Code><Message>%s</Message></Error>", code, message), status)
	return true
}

func (f *fake) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.requests = append(f.requests, r.Host+r.URL.Path)
	if f.front != nil && f.front(w, r) {
		return
	}
	key := r.URL.Path
	if !strings.HasPrefix(r.Host, "bucket.") {
		key = strings.TrimPrefix(key, "/bucket")
	}
	key = strings.TrimPrefix(key, "/")
	data, exists := f.objects[key]
	switch c := f.condition; {
	case key == "" && r.Method == http.MethodPost:
		f.deleteMany(w, r, body)
	case key == "":
		f.list(w, r)
	case r.Method == http.MethodPut && exists && c.header != "" && r.Header.Get(c.header) == c.value:
		refuse(w, map[string]int{"PreconditionFailed": 412, "FileAlreadyExists": 409}[c.refusal], c.refusal, "")
	case r.Method == http.MethodPut:
		f.objects[key] = body
	case !exists:
		refuse(w, http.StatusNotFound, "NoSuchKey", "")
	case r.Method == http.MethodDelete:
		delete(f.objects, key)
	default:
		var first, last int
		if n, _ := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last); n == 2 && last >= len(data) {
			r.Header.Del("Range") // as Aliyun does
		}
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
	}
}

func (f *fake) list(w io.Writer, r *http.Request) {
	type object struct {
		Key  string
		Size int
	}
	var page struct {
		XMLName               xml.Name `xml:"ListBucketResult"`
		Contents              []object
		IsTruncated           bool
		NextContinuationToken string `xml:",omitempty"`
	}
	query := r.URL.Query()
	size := ensure.Value(strconv.Atoi(cmp.Or(query.Get("max-keys"), "100")))
	for _, key := range slices.Sorted(maps.Keys(f.objects)) {
		if rest, ok := strings.CutPrefix(key, query.Get("prefix")); !ok || strings.Contains(rest, "/") || key <= query.Get("continuation-token") {
			continue
		}
		if page.IsTruncated = len(page.Contents) == size; page.IsTruncated {
			if !f.noTokens {
				page.NextContinuationToken = page.Contents[size-1].Key
			}
			break
		}
		page.Contents = append(page.Contents, object{key, len(f.objects[key])})
	}
	_ = xml.NewEncoder(w).Encode(page)
}

// deleteMany demands Content-MD5, as Aliyun and older MinIO do.
func (f *fake) deleteMany(w http.ResponseWriter, r *http.Request, body []byte) {
	var request struct{ Object []struct{ Key string } }
	sum := md5.Sum(body)
	if r.Header.Get("Content-MD5") != base64.StdEncoding.EncodeToString(sum[:]) || hasHeader(r, "X-Amz-Checksum") || hasHeader(r, "X-Amz-Sdk-Checksum") ||
		xml.Unmarshal(body, &request) != nil || len(request.Object) > 1000 {
		refuse(w, http.StatusBadRequest, "InvalidRequest", "")
		return
	}
	var reply strings.Builder
	for _, o := range request.Object {
		if o.Key == f.busyKey {
			f.busyKey = ""
			fmt.Fprintf(&reply, "<Error><Key>%s</Key><Code>InternalError</Code></Error>", o.Key)
			continue
		}
		delete(f.objects, o.Key)
		fmt.Fprintf(&reply, "<Deleted><Key>%s</Key></Deleted>", o.Key)
	}
	_, _ = fmt.Fprintf(w, "<DeleteResult>%s</DeleteResult>", &reply)
}

func (f *fake) keys() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Sorted(maps.Keys(f.objects))
}

// toServer sends every request to a test's server, whatever host it names.
type toServer struct{ *httptest.Server }

func (s toServer) Do(r *http.Request) (*http.Response, error) {
	r.Host, r.URL.Host, r.URL.Scheme = cmp.Or(r.Host, r.URL.Host), s.Listener.Addr().String(), "http"
	return s.Client().Transport.RoundTrip(r)
}

func setAWS(t *testing.T, env ...string) {
	for _, pair := range append([]string{
		"AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}, env...) {
		name, value, _ := strings.Cut(pair, "=")
		if t.Setenv(name, value); value == "" {
			ensure.NoError(t, os.Unsetenv(name))
		}
	}
}

// open opens a store on the server, with no region set.
func (f *fake) open(t *testing.T, prefix string) *Store {
	if f.objects == nil {
		f.objects = map[string][]byte{}
	}
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)
	setAWS(t, "AWS_ENDPOINT_URL="+f.endpoint, "AWS_ENDPOINT_URL_S3=", "AWS_REGION=", "AWS_DEFAULT_REGION=",
		"AWS_ACCESS_KEY_ID="+fakeKey.AccessKeyID, "AWS_SECRET_ACCESS_KEY="+fakeKey.SecretAccessKey)
	s := ensure.Value(Open(t.Context(), "s3://bucket/"+prefix, time.Second))
	b := s.backend.(*bucket)
	b.client = s3.New(b.client.Options(), func(o *s3.Options) { o.HTTPClient = toServer{server} })
	return s
}

var fakeKey = aws.Credentials{AccessKeyID: "GOOGKEY", SecretAccessKey: "secret"}

// plain behaves as MinIO does.
func plain() *fake {
	return &fake{endpoint: "https://store.test", condition: condition{"If-None-Match", "*", "PreconditionFailed"}}
}

func hasHeader(r *http.Request, prefix string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(r.Header)), func(name string) bool { return strings.HasPrefix(name, prefix) })
}

func google() *fake {
	f := &fake{endpoint: "https://google.test", condition: condition{"x-goog-if-generation-match", "0", "PreconditionFailed"}}
	f.front = func(w http.ResponseWriter, r *http.Request) bool {
		w.Header().Set("X-GUploader-UploadID", "id")
		signature := r.Header.Get("Authorization")
		switch {
		case strings.Contains(signature, "accept-encoding"), hasHeader(r, "X-Amz-Checksum"), hasHeader(r, "X-Amz-Trailer"):
			return refuse(w, http.StatusForbidden, "SignatureDoesNotMatch", "")
		case r.URL.Query().Has("delete"):
			return refuse(w, http.StatusBadRequest, "NotImplemented", "")
		case r.URL.Query().Has("x-id"):
			return refuse(w, http.StatusBadRequest, "InvalidArgument", "x-id")
		case hasHeader(r, "X-Goog-") && hasHeader(r, "X-Amz-"):
			return refuse(w, http.StatusBadRequest, "ExcessHeaderValues", "")
		case hasHeader(r, "X-Goog-"):
			signForGoogle(fakeKey, r, r.Header.Get("X-Goog-Content-Sha256"), ensure.Value(time.Parse("20060102T150405Z", r.Header.Get("X-Goog-Date"))))
			return r.Header.Get("Authorization") != signature && refuse(w, http.StatusForbidden, "SignatureDoesNotMatch", "")
		}
		return false
	}
	return f
}

// virtualHosts behaves as Aliyun and Tencent do. With no header, its bucket has versioning.
func virtualHosts(pathRefusal, header string) *fake {
	f := &fake{endpoint: "https://oss.test", condition: condition{header, "true", "FileAlreadyExists"}}
	f.front = func(w http.ResponseWriter, r *http.Request) bool {
		if r.Host != "bucket.oss.test" {
			return refuse(w, http.StatusForbidden, pathRefusal, "")
		}
		return unconditional(w, r)
	}
	return f
}

func unconditional(w http.ResponseWriter, r *http.Request) bool {
	return r.Header.Get("If-None-Match") != "" && refuse(w, http.StatusNotImplemented, "NotImplemented", "")
}

// amazon has its bucket in eu-west-1. It says so in a redirect's header, or else only in an error's message.
func amazon(redirects bool) *fake {
	f := plain()
	f.endpoint = ""
	f.front = func(w http.ResponseWriter, r *http.Request) bool {
		switch {
		case r.Host == "bucket.s3.eu-west-1.amazonaws.com" && strings.Contains(r.Header.Get("Authorization"), "/eu-west-1/"):
			return false
		case redirects:
			w.Header().Set("x-amz-bucket-region", "eu-west-1")
			return refuse(w, http.StatusMovedPermanently, "PermanentRedirect", "")
		}
		return refuse(w, http.StatusBadRequest, "AuthorizationHeaderMalformed", "the region 'us-east-1' is wrong; expecting 'eu-west-1'")
	}
	return f
}
