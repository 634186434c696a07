package storage

import (
	"context"
	"io"
	"net/http"
	"path"
	"strconv"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// objectRoutes lets hostd keep persistent volumes in the store.
func (s *server) objectRoutes(mux *http.ServeMux) {
	s.handleObject(mux, storageapi.PutObjectPath, putObject)
	s.handleObject(mux, storageapi.GetObjectPath, getObject)
	query(s, mux, storageapi.ListObjects, func(ctx context.Context, st *storage, prefix string) ([]store.Object, error) {
		if err := checkVolumeKey(prefix); err != nil {
			return nil, err
		}
		return st.store.List(ctx, prefix)
	})
	command(s, mux, storageapi.DeleteObjects, func(ctx context.Context, st *storage, objects []store.Object) error {
		for _, o := range objects {
			if err := checkVolumeKey(o.Key); err != nil {
				return err
			}
		}
		return st.store.Delete(ctx, objects)
	})
	command(s, mux, storageapi.CheckMayDelete, func(ctx context.Context, st *storage, _ rpc.Empty) error {
		return st.store.CheckMayDelete(ctx)
	})
}

func checkVolumeKey(key string) error {
	if folder, name := path.Split(key); folder != volumelog.DataFolder && folder != volumelog.ClaimFolder || name == "" || name[0] == '.' {
		return rpc.Errorf(rpc.Invalid, "%.200q is not the key of a persistent volume's object", key)
	}
	return nil
}

func (s *server) handleObject(mux *http.ServeMux, path string, serve func(st *store.Store, key string, r *http.Request) ([]byte, error)) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		var data []byte
		key, st := r.URL.Query().Get("key"), s.storage.Load()
		err := checkVolumeKey(key)
		if st == nil {
			err = rpc.Errorf(rpc.Unavailable, "the storage server has not been configured")
		} else if err == nil {
			data, err = serve(st.store, key, r)
		}
		if err != nil {
			rpc.WriteError(w, err)
			return
		}
		w.Header().Set("Content-Length", strconv.Itoa(len(data)))
		_, _ = w.Write(data) // fails only if the caller has gone
	})
}

func putObject(st *store.Store, key string, r *http.Request) ([]byte, error) {
	if r.ContentLength < 0 || r.ContentLength > volumelog.MaxObjectBytes {
		return nil, rpc.Errorf(rpc.Invalid, "an object must have a stated length of at most %d bytes", volumelog.MaxObjectBytes)
	}
	data := make([]byte, r.ContentLength)
	if _, err := io.ReadFull(r.Body, data); err != nil {
		return nil, err
	}
	return nil, st.Put(r.Context(), key, data)
}

func getObject(st *store.Store, key string, r *http.Request) ([]byte, error) {
	q := r.URL.Query()
	if maxBytes, err := strconv.ParseInt(q.Get("max"), 10, 64); err == nil {
		return st.Get(r.Context(), key, maxBytes)
	}
	offset, offsetErr := strconv.ParseInt(q.Get("offset"), 10, 64)
	length, lengthErr := strconv.ParseInt(q.Get("length"), 10, 64)
	if offsetErr != nil || lengthErr != nil || offset < 0 || length < 1 || length > volumelog.MaxObjectBytes {
		return nil, rpc.Errorf(rpc.Invalid, "a read needs max, or an offset and a length of at most %d", volumelog.MaxObjectBytes)
	}
	data := make([]byte, length)
	return data, st.ReadAt(r.Context(), key, data, offset)
}
