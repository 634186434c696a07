package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// An upload is a disk-only capture whose drive holds a plain tar, padded to whole blocks. So it is
// stored, cached, verified and collected as all captures are.

const (
	maxUploads    = 4
	blockBytes    = 4096
	uploadVersion = 1
	slotPrefix    = "upload-"
)

// uploadMeta is hostd's part of an upload's manifest.
type uploadMeta struct {
	Upload int   `json:"upload"` // the version
	Bytes  int64 `json:"bytes"`
}

func (b *Builder) spoolDir() string { return filepath.Join(b.dataDir, "uploads") }

// receive implements hostrpc.UploadPath.
func (b *Builder) receive(ctx context.Context, capture string, body io.Reader) error {
	release, err := take(ctx, b.receiving)
	if err != nil {
		return err
	}
	defer release()
	return b.keepUpload(ctx, capture, func(spooled spoolWriter) (int64, error) {
		size, err := spool(spooled.file, body, hostrpc.MaxUploadBytes, spooled.takeRoom)
		if errors.As(err, new(*fs.PathError)) {
			return 0, fmt.Errorf("keep the upload: %w", err)
		} else if err != nil {
			return 0, rpc.Errorf(rpc.Invalid, "the upload was refused: %v", err)
		}
		return size, nil
	})
}

// keepUpload makes a durable upload of the tar that write puts in a file. Write returns the tar's size.
func (b *Builder) keepUpload(ctx context.Context, capture string, write func(spoolWriter) (int64, error)) error {
	if err := os.MkdirAll(b.spoolDir(), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(b.spoolDir(), "")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	room := storageapi.FileRoom{Storage: b.host.Storage}
	size, err := write(spoolWriter{file, func(bytes int) error { return room.Take(ctx, bytes) }})
	if err != nil {
		return err
	}
	if err := file.Truncate((size/blockBytes + 1) * blockBytes); err != nil {
		return err
	}
	meta, _ := json.Marshal(uploadMeta{uploadVersion, size}) // no field can fail
	if _, err := storageapi.Import.Call(ctx, b.host.Storage, storageapi.ImportRequest{Capture: capture, Path: file.Name(), Meta: meta}); err != nil {
		return err
	}
	_, err = hostrpc.WaitDurable.Call(ctx, b.host.Storage, hostrpc.CaptureRef{Capture: capture})
	return err
}

// spool writes a tar or a gzipped tar to the file as a plain one, and checks it. It calls takeRoom before each write.
func spool(file *os.File, body io.Reader, limit int64, takeRoom func(bytes int) error) (int64, error) {
	buffered := bufio.NewReaderSize(body, bufferBytes)
	var r io.Reader = buffered
	if magic, _ := buffered.Peek(len(gzipMagic)); bytes.Equal(magic, gzipMagic) { // an error comes again below
		var err error
		if r, err = gzip.NewReader(buffered); err != nil {
			return 0, err
		}
	}
	size, err := io.Copy(spoolWriter{file, takeRoom}, io.LimitReader(r, limit+1))
	switch {
	case err != nil:
		return 0, err
	case size == 0:
		return 0, errors.New("it is empty")
	case size > limit:
		return 0, fmt.Errorf("it holds more than %d MiB", limit>>20)
	}
	_, err = readIndex(io.NewSectionReader(file, 0, size))
	return size, err
}

// spoolWriter returns its errors as PathErrors, so that callers can tell them from errors in the upload.
type spoolWriter struct {
	file     *os.File
	takeRoom func(bytes int) error
}

func (w spoolWriter) Write(p []byte) (int, error) {
	if err := w.takeRoom(len(p)); err != nil {
		return 0, &fs.PathError{Op: "write", Path: w.file.Name(), Err: err}
	}
	return w.file.Write(p)
}

// openUpload attaches an upload to a new slot and indexes it. release removes the slot.
func (b *Builder) openUpload(ctx context.Context, capture string) (_ *index, release func(), err error) {
	storage := b.host.Storage
	described, err := storageapi.Describe.Call(ctx, storage, hostrpc.CaptureRef{Capture: capture})
	if err != nil {
		return nil, nil, fmt.Errorf("read upload %s: %w", capture, err)
	}
	var meta uploadMeta
	if err := json.Unmarshal(described.Meta, &meta); err != nil || meta.Upload != uploadVersion {
		return nil, nil, rpc.Errorf(rpc.Invalid, "capture %s is not an upload that this host can read", capture)
	}
	slot := storageapi.Slot{Name: slotPrefix + strings.ToLower(rand.Text())}
	var file *os.File
	remove := func() {
		_ = file.Close() // only read, and perhaps never opened
		b.removeSlot(ctx, slot)
	}
	var files *index
	// The call must not be cancelled, or the server could create the slot after its removal.
	if _, err = storageapi.AddSlot.Call(context.WithoutCancel(ctx), storage, storageapi.AddSlotRequest{Slot: slot}); err == nil {
		_, err = storageapi.Attach.Call(ctx, storage, storageapi.AttachRequest{Slot: slot, Capture: capture})
	}
	if err == nil {
		file, err = os.Open(filepath.Join(b.dataDir, storageapi.MountName, slot.Name, storageapi.DriveFile(0)))
	}
	if err == nil {
		files, err = readIndex(io.NewSectionReader(contextReader{ctx, file}, 0, meta.Bytes))
	}
	if err != nil {
		remove()
		return nil, nil, fmt.Errorf("read upload %s: %w", capture, err)
	}
	return files, remove, nil
}

func (b *Builder) removeSlot(ctx context.Context, slot storageapi.Slot) {
	if _, err := storageapi.RemoveSlot.Call(context.WithoutCancel(ctx), b.host.Storage, slot); err != nil {
		b.host.Logger.Warn("cannot remove the slot of an upload", "slot", slot.Name, "error", err)
	}
}

type contextReader struct {
	ctx context.Context
	r   io.ReaderAt
}

func (c contextReader) ReadAt(p []byte, off int64) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.ReadAt(p, off)
}

// digestFiles implements hostrpc.DigestFiles.
func (b *Builder) digestFiles(ctx context.Context, req hostrpc.DigestRequest) ([]hostrpc.FilesDigest, error) {
	done, err := take(ctx, b.digesting)
	if err != nil {
		return nil, err
	}
	defer done()
	files, release, err := b.openUpload(ctx, req.Upload)
	if err != nil {
		return nil, err
	}
	defer release()
	digests := make([]hostrpc.FilesDigest, len(req.Selections))
	for i, s := range req.Selections {
		if digests[i].Digest, err = digest(files, s); errors.As(err, new(*fs.PathError)) || ctx.Err() != nil {
			return nil, errors.Join(err, ctx.Err())
		} else if err != nil {
			digests[i].Failure = err.Error()
		}
	}
	return digests, nil
}

func digest(files *index, s hostrpc.Selection) (string, error) {
	d := digester{sha256.New()}
	if err := filecopy.Pack(d, files, filecopy.Select(s)); err != nil {
		return "", err
	}
	return hex.EncodeToString(d.Sum(nil)), nil
}

// digester hashes files without their times, so that a fresh checkout of the same files hits the build cache.
type digester struct{ hash.Hash }

func (d digester) WriteHeader(h *tar.Header) error {
	_, err := fmt.Fprintf(d, "%q %c %o %d %q %q\n", h.Name, h.Typeflag, h.Mode, h.Size, h.Linkname, filecopy.Role(h))
	return err
}
