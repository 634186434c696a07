package build

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/net/http/httpproxy"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// hostd speaks HTTP and TLS itself, over connections that the guest's agent opens. So a download obeys the guest's egress
// rules, needs no program in the image, and trusts the host's certificate authorities.

const (
	// replyTimeout bounds the wait for the start of a server's answer.
	replyTimeout = 2 * time.Minute
	tarBlock     = 512
)

// fetch runs a step that downloads a file, and keeps it as an upload under the step's capture.
func (b *Builder) fetch(ctx context.Context, r runner, step hostrpc.Step) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	defer context.AfterFunc(r.vm.Life(), cancel)()
	env := step.Defaults.Env
	proxy := (&httpproxy.Config{HTTPProxy: env["HTTP_PROXY"], HTTPSProxy: env["HTTPS_PROXY"], NoProxy: env["NO_PROXY"]}).ProxyFunc()
	client := &http.Client{Transport: &http.Transport{
		DialContext:         func(ctx context.Context, _, address string) (net.Conn, error) { return r.vm.Connect(ctx, address) },
		Proxy:               func(req *http.Request) (*url.URL, error) { return proxy(req.URL) },
		TLSHandshakeTimeout: replyTimeout, ResponseHeaderTimeout: replyTimeout, DisableKeepAlives: true,
	}}
	var failed error
	err := b.keepUpload(ctx, step.Capture, func(spooled spoolWriter) (size int64, err error) {
		if size, err = download(ctx, client, *step.Fetch, spooled, r.log); !errors.As(err, new(*fs.PathError)) {
			failed = err
		}
		return size, err
	})
	if err != nil && failed == nil {
		return hostError{err}
	}
	return failed
}

// download writes a tar that holds the file, and returns the tar's size. The file is root's, has the mode 0600 and the
// server's time, as in BuildKit.
func download(ctx context.Context, client *http.Client, f hostrpc.Fetch, spooled spoolWriter, log func(string)) (int64, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, f.URL, nil)
	if err != nil {
		return 0, withoutURL(err)
	}
	if f.Authorization != "" {
		req.Header.Set("Authorization", f.Authorization) // the client drops it at a redirect to another domain
	}
	res, err := client.Do(req)
	if err != nil {
		return 0, fmt.Errorf("cannot download from %s: %w", req.URL.Host, withoutURL(err))
	}
	defer res.Body.Close()
	if res.StatusCode < http.StatusOK || res.StatusCode >= http.StatusMultipleChoices {
		return 0, fmt.Errorf("%s answered %d %s", res.Request.URL.Host, res.StatusCode, http.StatusText(res.StatusCode))
	}
	modified, _ := http.ParseTime(res.Header.Get("Last-Modified")) // without one, the time is the epoch
	// In GNU's format the header's length does not depend on the file's size, so it can be written again at the end.
	h := tar.Header{Typeflag: tar.TypeReg, Name: f.Name, Mode: 0o600, ModTime: cmp.Or(modified, time.Unix(0, 0)), Format: tar.FormatGNU}
	if err := tar.NewWriter(spooled).WriteHeader(&h); err != nil {
		return 0, err
	}
	sum := sha256.New()
	if h.Size, err = io.Copy(io.MultiWriter(spooled, sum), io.LimitReader(res.Body, hostrpc.MaxUploadBytes+1)); err != nil {
		return 0, fmt.Errorf("the download broke off after %s: %w", humanize.IBytes(uint64(h.Size)), err)
	}
	actual := fmt.Sprintf("sha256:%x", sum.Sum(nil))
	switch {
	case h.Size > hostrpc.MaxUploadBytes:
		return 0, fmt.Errorf("the file is larger than %d MiB", hostrpc.MaxUploadBytes>>20)
	case f.Checksum != "" && f.Checksum != actual:
		return 0, fmt.Errorf("the file has the checksum %s, and not %s", actual, f.Checksum)
	}
	log(fmt.Sprintf("downloaded %s, %s", humanize.IBytes(uint64(h.Size)), actual))
	return finishTar(spooled.file, &h)
}

// finishTar gives the header at the start of the file its size, and returns the size of the tar once it is padded.
func finishTar(file *os.File, h *tar.Header) (int64, error) {
	var header bytes.Buffer
	if err := tar.NewWriter(&header).WriteHeader(h); err != nil {
		return 0, err
	}
	_, err := file.WriteAt(header.Bytes(), 0)
	const endBlocks = 2
	return int64(header.Len()) + ((h.Size+tarBlock-1)/tarBlock+endBlocks)*tarBlock, err
}

// withoutURL leaves out of an error the URL, whose query can hold a signature.
func withoutURL(err error) error {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	}
	return err
}
