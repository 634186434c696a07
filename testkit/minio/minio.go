// Package minio runs a MinIO on loopback, for tests and benchmarks.
package minio

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/warren-vm/warren/internal/await"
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
	// Address is where it listens, as host:port.
	Address string
	// Stop kills it.
	Stop func()

	password string
	client   *s3.Client
}

// Start runs the minio on PATH, with an empty bucket in dir. If there is none, the error is exec.ErrNotFound.
func Start(dir string) (*Server, error) { return StartIn(dir, "") }

// StartIn is Start for a server that refuses requests for other regions than the one given. Env does not name that region.
func StartIn(dir, onlyRegion string) (*Server, error) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := &Server{Address: ln.Addr().String(), password: rand.Text()}
	_ = ln.Close()

	var log bytes.Buffer
	cmd := exec.Command("minio", "server", "--quiet", "--address", s.Address, filepath.Join(dir, "data"))
	cmd.Env = []string{
		"HOME=" + dir, "PATH=" + os.Getenv("PATH"), "MINIO_ROOT_USER=" + user, "MINIO_ROOT_PASSWORD=" + s.password,
		"MINIO_BROWSER=off", "MINIO_UPDATE=off", "MINIO_CI_CD=on", "MINIO_SITE_REGION=" + onlyRegion,
	}
	cmd.Stdout, cmd.Stderr = &log, &log
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	running, exited := context.WithCancel(context.Background())
	go func() {
		defer exited()
		_ = cmd.Wait()
	}()
	s.Stop = func() {
		_ = cmd.Process.Kill()
		<-running.Done()
	}

	// The client is set up as the storage server's is, so that a request costs the same.
	s.client = s3.New(s3.Options{
		BaseEndpoint: aws.String("http://" + s.Address), UsePathStyle: true, Region: cmp.Or(onlyRegion, region),
		Credentials: credentials.NewStaticCredentialsProvider(user, s.password, ""),
		HTTPClient:  &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 96}}, Retryer: aws.NopRetryer{},
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenRequired, ContinueHeaderThresholdBytes: -1,
	})
	ctx, cancel := context.WithTimeout(running, startTime)
	defer cancel()
	for {
		if _, err = s.client.CreateBucket(ctx, &s3.CreateBucketInput{Bucket: aws.String(Bucket)}); err == nil {
			return s, nil
		}
		if !await.Sleep(ctx, 25*time.Millisecond) {
			s.Stop()
			return nil, fmt.Errorf("MinIO did not start: %w\n%s", err, &log)
		}
	}
}

// URL returns a value for --store.
func (s *Server) URL(prefix string) string { return "s3://" + Bucket + "/" + prefix }

// Env returns the variables that point an AWS client at an endpoint that leads to the server, and nowhere else.
func (s *Server) Env(endpoint string) []string {
	return []string{
		"AWS_ENDPOINT_URL=" + endpoint, "AWS_REGION=" + region,
		"AWS_ACCESS_KEY_ID=" + user, "AWS_SECRET_ACCESS_KEY=" + s.password,
		"AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}
}

// Keys returns the size of each object of the store at URL(prefix), by its key within that store.
func (s *Server) Keys(ctx context.Context, prefix string) (map[string]int64, error) {
	if prefix != "" {
		prefix += "/"
	}
	sizes := map[string]int64{}
	pages := s3.NewListObjectsV2Paginator(s.client, &s3.ListObjectsV2Input{Bucket: aws.String(Bucket), Prefix: &prefix})
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, fmt.Errorf("list %q: %w", prefix, err)
		}
		for _, o := range page.Contents {
			sizes[strings.TrimPrefix(*o.Key, prefix)] = *o.Size
		}
	}
	return sizes, nil
}

// Get returns the object with a key within the bucket.
func (s *Server) Get(ctx context.Context, key string) ([]byte, error) {
	out, err := s.client.GetObject(ctx, &s3.GetObjectInput{Bucket: aws.String(Bucket), Key: &key})
	if err != nil {
		return nil, fmt.Errorf("get %q: %w", key, err)
	}
	defer out.Body.Close()
	return io.ReadAll(out.Body)
}

// Put replaces the object with a key within the bucket.
func (s *Server) Put(ctx context.Context, key string, data []byte) error {
	_, err := s.client.PutObject(ctx, &s3.PutObjectInput{Bucket: aws.String(Bucket), Key: &key, Body: bytes.NewReader(data)})
	return err
}

// Delete deletes the object with a key within the bucket.
func (s *Server) Delete(ctx context.Context, key string) error {
	_, err := s.client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: aws.String(Bucket), Key: &key})
	return err
}
