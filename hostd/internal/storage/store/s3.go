package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"runtime"
	"strings"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
)

// bucket is a store under a prefix of an S3 bucket. Each object is written with one request, so
// no multipart upload is ever left behind.
type bucket struct {
	client *s3.Client
	name   *string
	prefix string // empty, or ends with a slash
	// pageSize is how many objects a page of a listing should have.
	pageSize int32

	mu    sync.Mutex
	route route
}

// maxPageSize is the most that servers give. Unless it is asked for, Aliyun gives a tenth of it.
const maxPageSize = 1000

func openBucket(ctx context.Context, location string) (*bucket, error) {
	name, prefix, _ := strings.Cut(location, "/")
	if name == "" {
		return nil, errors.New("the bucket's name is empty")
	}
	if prefix = strings.Trim(prefix, "/"); prefix != "" {
		prefix += "/"
	}
	httpClient := awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) {
		// Enough for all fetches and uploads, which grow in number with the cores.
		t.MaxIdleConnsPerHost = max(96, 6*runtime.GOMAXPROCS(0))
		t.MaxIdleConns = t.MaxIdleConnsPerHost
	})
	cfg, err := config.LoadDefaultConfig(ctx, config.WithHTTPClient(httpClient), config.WithDefaultRegion("us-east-1"))
	if err != nil {
		return nil, fmt.Errorf("load the AWS configuration: %w", err)
	}
	client := s3.NewFromConfig(cfg, func(o *s3.Options) {
		o.HTTPSignerV4 = portableSigner{o.HTTPSignerV4}
		o.Retryer = aws.NopRetryer{} // callers retry, and cover cut replies too
		// Objects carry their own checksums, and not every S3 server knows the SDK's.
		o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		o.ContinueHeaderThresholdBytes = -1
	})
	first := route{region: cfg.Region, pathStyle: client.Options().BaseEndpoint != nil, condition: standardCondition}
	return &bucket{client: client, name: &name, prefix: prefix, pageSize: maxPageSize, route: first}, nil
}

func (b *bucket) key(key string) *string { return aws.String(b.prefix + key) }

func (b *bucket) location() string {
	location := strings.TrimSuffix("s3://"+*b.name+"/"+b.prefix, "/")
	if endpoint, err := url.Parse(aws.ToString(b.client.Options().BaseEndpoint)); err == nil && endpoint.Host != "" {
		location += " at " + endpoint.Host
	}
	return location
}

func errorCode(err error) string {
	if e, ok := errors.AsType[smithy.APIError](err); ok {
		return e.ErrorCode()
	}
	return ""
}

func (b *bucket) put(ctx context.Context, key string, data []byte) error {
	return b.write(ctx, key, data, func(*s3.Options) {})
}

func (b *bucket) write(ctx context.Context, key string, data []byte, option func(*s3.Options)) error {
	return b.send(func(address func(*s3.Options)) error {
		_, err := b.client.PutObject(ctx, &s3.PutObjectInput{Bucket: b.name, Key: b.key(key), Body: bytes.NewReader(data)}, address, option)
		return err
	})
}

// open begins a read. The reply has a ContentLength.
func (b *bucket) open(ctx context.Context, key string, byteRange *string) (out *s3.GetObjectOutput, _ error) {
	err := b.send(func(address func(*s3.Options)) (err error) {
		out, err = b.client.GetObject(ctx, &s3.GetObjectInput{Bucket: b.name, Key: b.key(key), Range: byteRange}, address)
		return err
	})
	switch code := errorCode(err); {
	case code == "NoSuchKey":
		return nil, ErrNotFound
	case code == "InvalidRange":
		return nil, errLength
	case err != nil:
		return nil, err
	case out.ContentLength == nil || *out.ContentLength < 0:
		_ = out.Body.Close()
		return nil, errors.New("the reply has no Content-Length")
	}
	return out, nil
}

func (b *bucket) get(ctx context.Context, key string, maxBytes int64) ([]byte, error) {
	out, err := b.open(ctx, key, nil)
	if err != nil {
		return nil, err
	}
	defer out.Body.Close()
	return readWhole(out.Body, *out.ContentLength, maxBytes)
}

func (b *bucket) readAt(ctx context.Context, key string, p []byte, off int64) error {
	out, err := b.open(ctx, key, aws.String(fmt.Sprintf("bytes=%d-%d", off, off+int64(len(p))-1)))
	if err != nil {
		return err
	}
	defer out.Body.Close()
	// Aliyun answers a range that passes the end with the whole object, which may happen to be as long.
	if *out.ContentLength != int64(len(p)) || off > 0 && out.ContentRange == nil {
		return errLength
	}
	if _, err := io.ReadFull(out.Body, p); err != nil {
		return fmt.Errorf("the reply was cut short: %w", err)
	}
	return nil
}

func (b *bucket) listPage(ctx context.Context, prefix, token string) (objects []Object, next string, _ error) {
	in := &s3.ListObjectsV2Input{Bucket: b.name, Prefix: b.key(prefix), Delimiter: aws.String("/"), MaxKeys: &b.pageSize}
	if token != "" {
		in.ContinuationToken = &token
	}
	var page *s3.ListObjectsV2Output
	if err := b.send(func(address func(*s3.Options)) (err error) {
		ctx, cancel := context.WithTimeout(ctx, transferTimeout)
		defer cancel()
		page, err = b.client.ListObjectsV2(ctx, in, address)
		return err
	}); err != nil {
		return nil, "", err
	}
	for _, o := range page.Contents {
		objects = append(objects, Object{Key: strings.TrimPrefix(aws.ToString(o.Key), b.prefix), Bytes: aws.ToInt64(o.Size)})
	}
	if !aws.ToBool(page.IsTruncated) {
		return objects, "", nil
	}
	// The SDK's paginator would take such a page for the last.
	if next = aws.ToString(page.NextContinuationToken); next == "" || next == token {
		return nil, "", errors.New("the server cut a listing short and gave no way to continue it, so it lacks ListObjectsV2")
	}
	return objects, next, nil
}
