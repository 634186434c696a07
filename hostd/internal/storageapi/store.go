package storageapi

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/url"
	"strconv"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// These reach the objects of persistent volumes, and no others. Each makes one attempt.
const (
	// PutObjectPath takes a POST of the object with the parameter key.
	PutObjectPath = "/volumes/v1/put-object"
	// GetObjectPath answers a POST with the object that has the parameter key. That is the whole object,
	// of at most max bytes, or else length bytes from offset.
	GetObjectPath = "/volumes/v1/get-object"

	// ListObjects takes a prefix.
	ListObjects   rpc.Method[string, []store.Object]    = "/volumes/v1/list-objects"
	DeleteObjects rpc.Method[[]store.Object, rpc.Empty] = "/volumes/v1/delete-objects"
	// CheckMayDelete answers Conflict if the cluster may not delete in its store.
	CheckMayDelete rpc.Method[rpc.Empty, rpc.Empty] = "/volumes/v1/check-may-delete"
)

// Objects has the methods of a store.Store, for a process without the store's credentials.
type Objects struct {
	Client rpc.Client
}

// AsOutage turns a failure to reach the storage server into rpc.Unavailable. The server's own errors pass unchanged.
func AsOutage(err error) error {
	if err != nil && !errors.As(err, new(*rpc.Error)) {
		return rpc.Errorf(rpc.Unavailable, "the host's storage server does not answer: %v", err)
	}
	return err
}

func (o Objects) post(ctx context.Context, path string, query url.Values, body []byte) ([]byte, error) {
	reply, err := o.Client.Post(ctx, path+"?"+query.Encode(), bytes.NewReader(body))
	if err != nil {
		return nil, AsOutage(err)
	}
	defer reply.Close()
	data, err := io.ReadAll(reply)
	return data, AsOutage(err)
}

// Put is store.Store.Put.
func (o Objects) Put(ctx context.Context, key string, data []byte) error {
	_, err := o.post(ctx, PutObjectPath, url.Values{"key": {key}}, data)
	return err
}

// Get is store.Store.Get.
func (o Objects) Get(ctx context.Context, key string, maxBytes int64) ([]byte, error) {
	return o.post(ctx, GetObjectPath, url.Values{"key": {key}, "max": {strconv.FormatInt(maxBytes, 10)}}, nil)
}

// ReadAt is store.Store.ReadAt.
func (o Objects) ReadAt(ctx context.Context, key string, p []byte, off int64) error {
	data, err := o.post(ctx, GetObjectPath, url.Values{"key": {key}, "offset": {strconv.FormatInt(off, 10)}, "length": {strconv.Itoa(len(p))}}, nil)
	copy(p, data)
	return err
}

// List is store.Store.List.
func (o Objects) List(ctx context.Context, prefix string) ([]store.Object, error) {
	objects, err := ListObjects.Call(ctx, o.Client, prefix)
	return objects, AsOutage(err)
}

// Delete is store.Store.Delete.
func (o Objects) Delete(ctx context.Context, objects []store.Object) error {
	_, err := DeleteObjects.Call(ctx, o.Client, objects)
	return AsOutage(err)
}

// CheckMayDelete is store.Store.CheckMayDelete.
func (o Objects) CheckMayDelete(ctx context.Context) error {
	_, err := CheckMayDelete.Call(ctx, o.Client, rpc.Empty{})
	return AsOutage(err)
}

// DescribeStore looks at the store now. If Configure has failed, it returns that error. It returns
// NotFound before the first Configure.
const DescribeStore rpc.Method[rpc.Empty, hostrpc.StoreStatus] = "/volumes/v1/describe-store"
