package floorrpc

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Send times traffic to a restored VM's agent, on a direct connection that stays open.
const Send rpc.Method[SendRequest, Timing] = "/floor/v1/send"

// SendRequest is the argument of Send.
type SendRequest struct {
	VM      VM      `json:"vm"`
	Traffic Traffic `json:"traffic"`
}

// Traffic is work for a guest's agent. One of its fields is set.
type Traffic struct {
	// Requests are empty, and go one after another.
	Requests int `json:"requests,omitempty"`
	// UploadMiB go to a file in the guest's memory.
	UploadMiB int `json:"upload_mib,omitempty"`
	// DownloadMiB must be the size of the last upload.
	DownloadMiB int `json:"download_mib,omitempty"`
}

const trafficFile = "/dev/shm/traffic"

// Time does the work, for the floor and for Warren alike. Of requests it returns the median time.
func (t Traffic) Time(ctx context.Context, agent envd.Client) (time.Duration, error) {
	switch {
	case t.Requests > 0:
		times := make([]time.Duration, t.Requests)
		for i := range times {
			began := time.Now()
			if err := agent.Health(ctx); err != nil {
				return 0, err
			}
			times[i] = time.Since(began)
		}
		slices.Sort(times)
		return times[len(times)/2], nil
	case t.UploadMiB > 0:
		data := make([]byte, t.UploadMiB<<20)
		rand.Read(data)
		began := time.Now()
		err := agent.WriteFile(ctx, "", trafficFile, bytes.NewReader(data))
		return time.Since(began), err
	}
	began := time.Now()
	file, err := agent.ReadFile(ctx, "", trafficFile)
	if err != nil {
		return 0, err
	}
	n, err := io.Copy(io.Discard, file)
	if want := int64(t.DownloadMiB) << 20; err == nil && n != want {
		err = fmt.Errorf("the download has %d bytes, not %d", n, want)
	}
	return time.Since(began), errors.Join(err, file.Close())
}
