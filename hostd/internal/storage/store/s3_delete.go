package store

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

func (b *bucket) remove(ctx context.Context, key string) error {
	err := b.send(func(address func(*s3.Options)) error {
		_, err := b.client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: b.name, Key: b.key(key)}, address)
		return err
	})
	if errorCode(err) == "NoSuchKey" {
		return nil
	}
	return err
}

// removeMany trusts only the keys that the reply names as deleted. A server without DeleteObjects, such as Google's, so
// costs one more request for each batch, and needs no setting.
func (b *bucket) removeMany(ctx context.Context, objects []Object) ([]Object, error) {
	if len(objects) < 2 {
		return objects, nil
	}
	in := &s3.DeleteObjectsInput{Bucket: b.name, Delete: &types.Delete{}}
	for _, o := range objects {
		in.Delete.Objects = append(in.Delete.Objects, types.ObjectIdentifier{Key: b.key(o.Key)})
	}
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	var out *s3.DeleteObjectsOutput
	if err := b.send(func(address func(*s3.Options)) (err error) {
		out, err = b.client.DeleteObjects(ctx, in, address, withContentMD5)
		return err
	}); throttled(err) {
		return objects, err
	} else if err != nil {
		return objects, nil
	}
	deleted := make(map[string]bool, len(out.Deleted))
	for _, d := range out.Deleted {
		deleted[aws.ToString(d.Key)] = true
	}
	return slices.DeleteFunc(slices.Clone(objects), func(o Object) bool { return deleted[b.prefix+o.Key] }), nil
}

// withContentMD5 replaces the SDK's checksum with Content-MD5, which Amazon accepts and which Aliyun and older MinIO demand.
func withContentMD5(o *s3.Options) {
	o.APIOptions = append(o.APIOptions, func(stack *middleware.Stack) error {
		// If the SDK renames these, it sends both checksums.
		_, _ = stack.Initialize.Remove("AWSChecksum:SetupInputContext")
		_, _ = stack.Finalize.Remove("AWSChecksum:ComputeInputPayloadChecksum")
		return smithyhttp.AddContentChecksumMiddleware(stack)
	})
}

// throttled reports whether the server has refused a request because it gets too many.
func throttled(err error) bool {
	refusal, ok := errors.AsType[*smithyhttp.ResponseError](err)
	return ok && refusal.Response != nil && refusal.Response.Response != nil &&
		(refusal.HTTPStatusCode() == http.StatusServiceUnavailable || refusal.HTTPStatusCode() == http.StatusTooManyRequests)
}
