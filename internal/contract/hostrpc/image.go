package hostrpc

import (
	"encoding/json"
	"log/slog"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods that hostd serves for OCI images. Each is abandoned if the caller goes away. What is wrong
// with an image has one of these codes: NotFound if it is missing, Denied if the login was refused,
// Unavailable if the registry is down or limits the rate, and otherwise Invalid.
const (
	// ResolveImage reads an image's manifest and configuration, and checks that the login reaches
	// every layer's blob.
	ResolveImage rpc.Method[ResolveRequest, Image] = "/host/v1/resolve-image"
	// ConvertLayer makes a disk-only capture of a disk with one more layer on it, and returns once
	// that is durable. The host holds it until Forget.
	ConvertLayer rpc.Method[ConvertRequest, ConvertResult] = "/host/v1/convert-layer"
	// VerifyLayer downloads a layer, checks its digest and its diff ID, and keeps nothing.
	VerifyLayer rpc.Method[LayerSource, rpc.Empty] = "/host/v1/verify-layer"
	// ConfigureImage makes a capture of a converted disk that carries an image's ENV, USER and
	// WORKDIR. It returns as ConvertLayer does.
	ConfigureImage rpc.Method[ConfigureImageRequest, ConvertResult] = "/host/v1/configure-image"
	// InspectConversion says how far the ConvertLayer that makes a capture is, or returns NotFound.
	InspectConversion rpc.Method[CaptureRef, ConversionStatus] = "/host/v1/inspect-conversion"
)

// RegistryLogin is what a registry is told, or for ECR an access key's ID and secret, which the host
// trades for a password. The zero value is anonymous.
type RegistryLogin struct {
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`
	// IdentityToken is an OAuth refresh token, which takes the password's place.
	IdentityToken string `json:"identity_token,omitempty"`
}

// LogValue keeps the secrets out of logs.
func (l RegistryLogin) LogValue() slog.Value { return slog.StringValue(l.Username) }

// Scratch is the reference of the image with no layers, for which no registry is asked.
const Scratch = "scratch"

// ImageSource says where an image is.
type ImageSource struct {
	Ref   string        `json:"ref"`
	Login RegistryLogin `json:"login,omitzero"`
	// Team is who pulls. Without a Login, the host uses the credential helper that its operator granted the team, if any.
	Team string `json:"team,omitempty"`
}

// ResolveRequest is the argument of ResolveImage.
type ResolveRequest struct {
	ImageSource
	// Manifests are those of the reference's last Image. The host downloads none that the reference still names.
	Manifests [][]byte `json:"manifests,omitempty"`
}

// Image is the manifest that suits the host's platform.
type Image struct {
	// Digest is that of the manifest or index that the reference names.
	Digest string       `json:"digest"`
	Layers []ImageLayer `json:"layers"`
	// Overlaybd takes the place of Layers if the image is in that format. See LinkImage.
	Overlaybd []ImageLayer `json:"overlaybd,omitempty"`
	Config    ImageConfig  `json:"config"`
	// Created and OCIConfig are the configuration's "created", and its "config" object as it is.
	Created   time.Time       `json:"created,omitzero"`
	OCIConfig json.RawMessage `json:"oci_config,omitempty"`
	// Converter is the host's version of the conversion. Disks of different versions share nothing.
	Converter int `json:"converter"`
	// Manifests are the indexes and the manifest as the registry sent them, unless they are very large.
	Manifests [][]byte `json:"manifests,omitempty"`
}

// ImageLayer is what a manifest claims about a layer. Only a download verifies it.
type ImageLayer struct {
	Digest string `json:"digest"`
	Bytes  int64  `json:"bytes"`
	// DiffID is the digest of the uncompressed tar.
	DiffID string `json:"diff_id,omitempty"`
}

// ImageConfig is the part of an image's configuration that sandboxes and builds use.
type ImageConfig struct {
	Env        map[string]string `json:"env,omitempty"`
	User       string            `json:"user,omitempty"`
	Workdir    string            `json:"workdir,omitempty"`
	Shell      []string          `json:"shell,omitempty"`
	Entrypoint []string          `json:"entrypoint,omitempty"`
	Cmd        []string          `json:"cmd,omitempty"`
	OnBuild    []string          `json:"on_build,omitempty"`
}

// LayerSource says where a layer is.
type LayerSource struct {
	ImageSource
	Layer ImageLayer `json:"layer"`
}

// ConvertRequest is the argument of ConvertLayer.
type ConvertRequest struct {
	LayerSource
	// Capture is the ID to give the result.
	Capture string `json:"capture"`
	// Parent is a result of ConvertLayer. If it is empty so is the layer, and the result is the empty
	// file system that all images start from.
	Parent string `json:"parent,omitempty"`
	// Converter is what ResolveImage said. A host that has since changed its version is Unavailable.
	Converter int `json:"converter"`
}

// ConfigureImageRequest is the argument of ConfigureImage.
type ConfigureImageRequest struct {
	Capture string      `json:"capture"`
	Parent  string      `json:"parent"`
	Config  ImageConfig `json:"config"`
}

// ConvertResult describes a converted disk.
type ConvertResult struct {
	DiskMiB int `json:"disk_mib"`
}

// ConversionStatus is the reply of InspectConversion.
type ConversionStatus struct {
	// Downloaded and Unpacked each count up to the layer's Bytes.
	Downloaded int64 `json:"downloaded"`
	Unpacked   int64 `json:"unpacked"`
}
