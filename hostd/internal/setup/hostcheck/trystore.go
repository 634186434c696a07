package hostcheck

import (
	"context"
	"errors"
	"io/fs"

	"github.com/aws/smithy-go"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
)

// storeFixes says, for each of store.Try's operations, what to do if it fails and what to allow if it is denied.
var storeFixes = map[string]struct{ fix, permission string }{
	"open":       {"give an absolute directory or s3://bucket/prefix, and check the AWS_* variables", ""},
	"reach":      {"check the mount, or AWS_ENDPOINT_URL, the credentials and the network", "s3:GetObject and s3:ListBucket"},
	"create":     {"use a bucket that has conditional writes, or a writable directory that has hard links", "s3:PutObject and s3:GetObject"},
	"write":      {"check the store's room, and any proxy's limit on a request's size", "s3:PutObject"},
	"read":       {"reach the store without a proxy that caches or changes objects", "s3:GetObject"},
	"read range": {"use a server, and any proxy, that honours the Range header", "s3:GetObject"},
	"list":       {"use a store whose listings are current, and which has ListObjectsV2 if it is a bucket", "s3:ListBucket"},
	"overwrite":  {"use a store that has neither a retention rule nor a cache before it", "s3:PutObject and s3:GetObject"},
	"delete":     {"use a store that has neither a retention rule nor a cache before it", "s3:DeleteObject and s3:ListBucket"},
	"clean up":   {"delete that folder yourself", ""},
}

// TryStore makes every kind of request that Warren needs of a store, in a folder of its own that it removes.
func TryStore(ctx context.Context, url string) []Result {
	var results []Result
	for _, o := range store.Try(ctx, url) {
		switch {
		case o.Err == nil:
			results = append(results, Result{o.Operation, OK, o.Detail, ""})
		case errors.Is(o.Err, store.ErrUnconditional):
			results = append(results, Result{o.Operation, Warn, o.Err.Error(), "never start two new clusters on this store at the same time"})
		default:
			results = append(results, Result{o.Operation, Fail, o.Err.Error(), storeFix(o)})
		}
	}
	return results
}

func storeFix(o store.Outcome) string {
	known, code := storeFixes[o.Operation], ""
	if refusal, ok := errors.AsType[smithy.APIError](o.Err); ok {
		code = refusal.ErrorCode()
	}
	switch {
	case code == "NoSuchBucket":
		return "create the bucket, or correct its name"
	case code == "InvalidAccessKeyId", code == "SignatureDoesNotMatch":
		return "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL for a store that is not Amazon's"
	case code == "AccessDenied" && known.permission != "":
		return "give the credentials " + known.permission
	case o.Operation == "reach" && errors.Is(o.Err, fs.ErrNotExist):
		return "create or mount the directory"
	case errors.Is(o.Err, fs.ErrPermission):
		return "use sudo, and let root write to the share"
	}
	return known.fix
}
