// Package counting measures a stream while another goroutine reports its progress.
package counting

import (
	"io"
	"sync/atomic"
)

// Reader returns a reader that adds to total what it reads from r.
func Reader(r io.Reader, total *atomic.Int64) io.Reader { return reader{r, total} }

type reader struct {
	io.Reader
	total *atomic.Int64
}

func (r reader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.total.Add(int64(n))
	return n, err
}
