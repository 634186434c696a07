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
}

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
		o.UsePathStyle = o.BaseEndpoint != nil
		o.Retryer = aws.NopRetryer{} // callers retry, and cover cut replies too
		// Objects carry their own checksums, and not every S3 server knows the SDK's.
		o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		o.ContinueHeaderThresholdBytes = -1
	})
	return &bucket{client: client, name: &name, prefix: prefix}, nil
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
	_, err := b.client.PutObject(ctx, &s3.PutObjectInput{Bucket: b.name, Key: b.key(key), Body: bytes.NewReader(data)})
	return err
}

func (b *bucket) create(ctx context.Context, key string, data []byte) error {
	_, err := b.client.PutObject(ctx, &s3.PutObjectInput{
		Bucket: b.name, Key: b.key(key), Body: bytes.NewReader(data), IfNoneMatch: aws.String("*"),
	})
	switch errorCode(err) {
	case "PreconditionFailed":
		return nil
	case "NotImplemented": // a server without conditional writes
		return b.put(ctx, key, data)
	}
	return err
}

func (b *bucket) open(ctx context.Context, key string, byteRange *string) (io.ReadCloser, int64, error) {
	out, err := b.client.GetObject(ctx, &s3.GetObjectInput{Bucket: b.name, Key: b.key(key), Range: byteRange})
	switch code := errorCode(err); {
	case code == "NoSuchKey":
		return nil, 0, ErrNotFound
	case code == "InvalidRange":
		return nil, 0, errLength
	case err != nil:
		return nil, 0, err
	case out.ContentLength == nil || *out.ContentLength < 0:
		_ = out.Body.Close()
		return nil, 0, errors.New("the reply has no Content-Length")
	}
	return out.Body, *out.ContentLength, nil
}

func (b *bucket) get(ctx context.Context, key string, maxBytes int64) ([]byte, error) {
	body, size, err := b.open(ctx, key, nil)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return readWhole(body, size, maxBytes)
}

func (b *bucket) readAt(ctx context.Context, key string, p []byte, off int64) error {
	body, size, err := b.open(ctx, key, aws.String(fmt.Sprintf("bytes=%d-%d", off, off+int64(len(p))-1)))
	if err != nil {
		return err
	}
	defer body.Close()
	if size != int64(len(p)) {
		return errLength
	}
	if _, err := io.ReadFull(body, p); err != nil {
		return fmt.Errorf("the reply was cut short: %w", err)
	}
	return nil
}

func (b *bucket) list(ctx context.Context, prefix string) ([]Object, error) {
	var objects []Object
	pages := s3.NewListObjectsV2Paginator(b.client, &s3.ListObjectsV2Input{
		Bucket: b.name, Prefix: b.key(prefix), Delimiter: aws.String("/"),
	})
	for pages.HasMorePages() {
		pageCtx, cancel := context.WithTimeout(ctx, transferTimeout)
		page, err := pages.NextPage(pageCtx)
		cancel()
		if err != nil {
			return nil, err
		}
		for _, o := range page.Contents {
			objects = append(objects, Object{Key: strings.TrimPrefix(aws.ToString(o.Key), b.prefix), Bytes: aws.ToInt64(o.Size)})
		}
	}
	return objects, nil
}

func (b *bucket) remove(ctx context.Context, key string) error {
	_, err := b.client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: b.name, Key: b.key(key)})
	if errorCode(err) == "NoSuchKey" {
		return nil
	}
	return err
}
