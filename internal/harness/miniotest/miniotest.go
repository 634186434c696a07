// Package miniotest runs a real MinIO for a test, behind a proxy that can fail.
//
// It uses only loopback, unless EnvAt is called. Call it from tests that testnet confines.
package miniotest

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

// Bucket is the server's one bucket.
const Bucket = "warren"

const (
	user      = "warren-test"
	region    = "us-east-1"
	startTime = 2 * time.Minute
)

// Server is a running MinIO.
type Server struct {
	*proxy
	password string
	client   *s3.Client // goes past the proxy
}

// Start runs MinIO with an empty bucket until the test ends. It skips the test if minio is not on
// PATH.
func Start(t testing.TB) *Server {
	t.Helper()
	program, err := exec.LookPath("minio")
	if err != nil {
		t.Skip("minio is not on PATH; `make deps` installs it")
	}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	address := ln.Addr().String()
	s := &Server{password: rand.Text(), proxy: startProxy(t, address)}
	_ = ln.Close()

	dir := t.TempDir()
	var log bytes.Buffer
	cmd := exec.Command(program, "server", "--quiet", "--address", address, filepath.Join(dir, "data"))
	cmd.Env = []string{
		"HOME=" + dir, "PATH=" + os.Getenv("PATH"), "MINIO_ROOT_USER=" + user, "MINIO_ROOT_PASSWORD=" + s.password,
		"MINIO_BROWSER=off", "MINIO_UPDATE=off", "MINIO_CI_CD=on",
	}
	cmd.Stdout, cmd.Stderr = &log, &log
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	running, exited := context.WithCancel(context.Background())
	go func() {
		defer exited()
		_ = cmd.Wait()
	}()
	stop := func() {
		_ = cmd.Process.Signal(syscall.SIGKILL)
		<-running.Done()
	}
	t.Cleanup(stop)

	s.client = s3.New(s3.Options{
		BaseEndpoint: aws.String("http://" + address), UsePathStyle: true, Region: region,
		Credentials: credentials.NewStaticCredentialsProvider(user, s.password, ""),
		HTTPClient:  &http.Client{Transport: &http.Transport{}}, Retryer: aws.NopRetryer{},
	})
	ctx, cancel := context.WithTimeout(running, startTime)
	defer cancel()
	for {
		_, err := s.client.CreateBucket(ctx, &s3.CreateBucketInput{Bucket: aws.String(Bucket)})
		if err == nil {
			return s
		}
		if ctx.Err() != nil {
			stop()
			t.Fatalf("MinIO did not start: %v\n%s", err, log.String())
		}
		time.Sleep(25 * time.Millisecond)
	}
}

// URL returns a value for --store.
func (s *Server) URL(prefix string) string { return "s3://" + Bucket + "/" + prefix }

// Env returns the variables that point an AWS client at the proxy, and nowhere else.
func (s *Server) Env() []string { return s.env(s.server.URL) }

// EnvAt is Env for clients in other namespaces. It makes the proxy listen on that address of this one.
func (s *Server) EnvAt(t testing.TB, ip string) []string {
	t.Helper()
	ln, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: s.server.Config.Handler, ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(ln) }()
	t.Cleanup(func() { _ = server.Close() })
	return s.env("http://" + ln.Addr().String())
}

func (s *Server) env(endpoint string) []string {
	return []string{
		"AWS_ENDPOINT_URL=" + endpoint, "AWS_REGION=" + region,
		"AWS_ACCESS_KEY_ID=" + user, "AWS_SECRET_ACCESS_KEY=" + s.password,
		"AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}
}

// Keys returns the size of each object of the store at URL(prefix), by its key within that store.
func (s *Server) Keys(t testing.TB, prefix string) map[string]int64 {
	t.Helper()
	if prefix != "" {
		prefix += "/"
	}
	sizes := map[string]int64{}
	pages := s3.NewListObjectsV2Paginator(s.client, &s3.ListObjectsV2Input{Bucket: aws.String(Bucket), Prefix: &prefix})
	for pages.HasMorePages() {
		page, err := pages.NextPage(t.Context())
		if err != nil {
			t.Fatalf("list %q: %v", prefix, err)
		}
		for _, o := range page.Contents {
			sizes[strings.TrimPrefix(*o.Key, prefix)] = *o.Size
		}
	}
	return sizes
}

// Get returns the object with a key within the bucket.
func (s *Server) Get(t testing.TB, key string) []byte {
	t.Helper()
	out, err := s.client.GetObject(t.Context(), &s3.GetObjectInput{Bucket: aws.String(Bucket), Key: &key})
	if err != nil {
		t.Fatalf("get %q: %v", key, err)
	}
	defer out.Body.Close()
	data, err := io.ReadAll(out.Body)
	if err != nil {
		t.Fatalf("get %q: %v", key, err)
	}
	return data
}

// Put replaces the object with a key within the bucket.
func (s *Server) Put(t testing.TB, key string, data []byte) {
	t.Helper()
	if _, err := s.client.PutObject(t.Context(), &s3.PutObjectInput{Bucket: aws.String(Bucket), Key: &key, Body: bytes.NewReader(data)}); err != nil {
		t.Fatalf("put %q: %v", key, err)
	}
}
