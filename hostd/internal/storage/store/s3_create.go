package store

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// condition is the header that forbids a write to replace an object, and the code with which the server then refuses.
type condition struct{ header, value, refusal string }

var (
	standardCondition = condition{"If-None-Match", "*", "PreconditionFailed"}
	// Google accepts the standard header on a write, and ignores it.
	googleCondition = condition{"X-Goog-If-Generation-Match", "0", "PreconditionFailed"}
	// Aliyun and Tencent ignore their own headers in a bucket that has versioning.
	aliyunCondition  = condition{"X-Oss-Forbid-Overwrite", "true", "FileAlreadyExists"}
	tencentCondition = condition{"X-Cos-Forbid-Overwrite", "true", "FileAlreadyExists"}
)

// notImplemented is the answer of a server that admits to having no conditional writes.
const notImplemented = "NotImplemented"

func (c condition) apply(o *s3.Options) {
	set := func(ctx context.Context, in middleware.BuildInput, next middleware.BuildHandler) (middleware.BuildOutput, middleware.Metadata, error) {
		r := in.Request.(*smithyhttp.Request)
		r.Header.Set(c.header, c.value)
		r.Close = true // MinIO drops the connection after it has refused, which would fail the next request on it
		return next.HandleBuild(ctx, in)
	}
	o.APIOptions = append(o.APIOptions, func(stack *middleware.Stack) error {
		return stack.Build.Add(middleware.BuildMiddlewareFunc("Condition", set), middleware.After)
	})
}

// refused reports whether the error says that the object exists. The status 412 is enough, since a server that drops
// the connection after it can cut off the body that has the code.
func (c condition) refused(err error) bool {
	reply, ok := errors.AsType[*smithyhttp.ResponseError](err)
	return errorCode(err) == c.refusal || ok && reply.HTTPStatusCode() == http.StatusPreconditionFailed
}

func (b *bucket) create(ctx context.Context, key string, data []byte) error {
	// Only the owner record decides between clusters. A store that has one stays usable whatever its server does.
	if key == OwnerKey {
		if err := b.checkCondition(ctx); err != nil {
			return err
		}
	}
	c := b.currentRoute().condition
	err := b.write(ctx, key, data, c.apply)
	switch {
	case c.refused(err):
		return nil
	case errorCode(err) == notImplemented:
		return b.put(ctx, key, data)
	}
	return err
}

// checkCondition returns rpc.Conflict if the server accepts the condition and replaces the object all the same.
func (b *bucket) checkCondition(ctx context.Context) error {
	key, err := probe(rand.Text())
	if err != nil {
		return err
	}
	data := []byte("{}\n")
	if err := b.put(ctx, key, data); err != nil {
		return err
	}
	defer func() { _ = b.remove(ctx, key) }() // or else collection does
	c := b.currentRoute().condition
	err = b.write(ctx, key, data, c.apply)
	if err == nil {
		return rpc.Errorf(rpc.Conflict, "the server ignores %q and replaces the object, so two clusters could both claim the store; "+
			"use a server that has conditional writes, and on Aliyun or Tencent a bucket that never had versioning", c.header+": "+c.value)
	}
	if c.refused(err) || errorCode(err) == notImplemented {
		return nil
	}
	return err
}
