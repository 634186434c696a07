package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/firecracker-microvm/firecracker-go-sdk/client"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	httptransport "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/warren-vm/warren/internal/unixsocket"
)

// api is the SDK's generated client, without the SDK's own timeouts and signal handling. The SDK
// describes Firecracker 1.0, so put carries the bodies that have grown since.
type api struct {
	operations.ClientIface
	transport   runtime.ClientTransport
	connections *http.Transport
}

func newAPI(socket string) *api {
	connections := unixsocket.Transport(socket)
	transport := httptransport.New(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes)
	transport.Transport = connections
	return &api{ClientIface: client.New(transport, strfmt.Default).Operations, transport: transport, connections: connections}
}

func (a *api) put(ctx context.Context, path string, body any) error {
	_, err := a.transport.Submit(&runtime.ClientOperation{
		Context:            ctx,
		Method:             http.MethodPut,
		PathPattern:        path,
		ProducesMediaTypes: []string{runtime.JSONMime},
		ConsumesMediaTypes: []string{runtime.JSONMime},
		Params: runtime.ClientRequestWriterFunc(func(r runtime.ClientRequest, _ strfmt.Registry) error {
			return errors.Join(r.SetTimeout(0), r.SetBodyParam(body))
		}),
		Reader: runtime.ClientResponseReaderFunc(func(r runtime.ClientResponse, c runtime.Consumer) (any, error) {
			if r.Code() == http.StatusNoContent {
				return struct{}{}, nil
			}
			var fault models.Error
			if err := c.Consume(r.Body(), &fault); err != nil {
				return nil, err
			}
			return nil, errors.New(fault.FaultMessage)
		}),
	})
	return err
}

type balloon struct {
	AmountMiB         int  `json:"amount_mib"`
	DeflateOnOOM      bool `json:"deflate_on_oom"`
	FreePageReporting bool `json:"free_page_reporting"`
}

type snapshotLoad struct {
	SnapshotPath    string        `json:"snapshot_path"`
	MemBackend      memoryBackend `json:"mem_backend"`
	TrackDirtyPages bool          `json:"track_dirty_pages"`
	ResumeVM        bool          `json:"resume_vm"`
}

type memoryBackend struct {
	Type string `json:"backend_type"`
	Path string `json:"backend_path"`
}

// withoutVirtualization is a CPU template that hides Intel's VMX and AMD's SVM. With them a guest could run
// VMs of its own, whose state no snapshot saves, on code in the host's kernel that is a large attack surface.
var withoutVirtualization = json.RawMessage(`{"cpuid_modifiers": [
	{"leaf": "0x1",        "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": "0bxxxxxxxx_xxxxxxxx_xxxxxxxx_xx0xxxxx"}]},
	{"leaf": "0x80000001", "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": "0bxxxxxxxx_xxxxxxxx_xxxxxxxx_xxxxx0xx"}]}
]}`)
