// Package imagetest makes OCI images for tests and benchmarks, and serves them on loopback.
package imagetest

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// Media types.
const (
	OCIManifest    = "application/vnd.oci.image.manifest.v1+json"
	OCIIndex       = "application/vnd.oci.image.index.v1+json"
	DockerManifest = "application/vnd.docker.distribution.manifest.v2+json"
	plainLayer     = "application/vnd.oci.image.layer.v1.tar"
)

// Entry is a header and the content that goes with it.
type Entry struct {
	tar.Header
	Content string
}

// File returns a regular file.
func File(name string, mode int64, content string) Entry {
	return Entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode}, content}
}

// Dir returns a directory.
func Dir(name string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

// Symlink returns a symbolic link.
func Symlink(name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

// Link returns a hard link.
func Link(name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target}}
}

// Tar returns an archive of the entries. It panics on a header that no tar can hold.
func Tar(entries ...Entry) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, e := range entries {
		if e.Size, e.Format = int64(len(e.Content)), tar.FormatPAX; e.ModTime.IsZero() {
			e.ModTime = time.Unix(1e9, 0)
		}
		check(w.WriteHeader(&e.Header))
		_, err := w.Write([]byte(e.Content))
		check(err)
	}
	check(w.Close())
	return b.Bytes()
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// Digest returns the digest of data.
func Digest(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }

// Layer is a blob, and what an image says about it.
type Layer struct {
	Blob        []byte
	DiffID      string
	MediaType   string
	Annotations map[string]string
	// filler stands in for a Blob that is too large to hold.
	filler *filler
}

// Plain returns a layer that is not compressed.
func Plain(archive []byte) Layer {
	return Layer{Blob: archive, DiffID: Digest(archive), MediaType: plainLayer}
}

// Gzip returns a layer compressed with gzip.
func Gzip(archive []byte) Layer {
	var b bytes.Buffer
	w, _ := gzip.NewWriterLevel(&b, gzip.BestSpeed)
	_, _ = w.Write(archive) // Close reports it
	check(w.Close())
	return Layer{Blob: b.Bytes(), DiffID: Digest(archive), MediaType: plainLayer + "+gzip"}
}

// Zstd returns a layer compressed with zstd.
func Zstd(archive []byte) Layer {
	w, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	check(err)
	return Layer{Blob: w.EncodeAll(archive, nil), DiffID: Digest(archive), MediaType: plainLayer + "+zstd"}
}

// Image is one platform's image.
type Image struct {
	Layers  []Layer
	Env     []string
	User    string
	Workdir string
	// Entrypoint and Cmd are left out of the configuration if they are nil.
	Entrypoint, Cmd []string
	// Arch is this machine's if empty.
	Arch string
	// Docker selects Docker's media types, whose layers are gzip.
	Docker bool
}

// Document is a manifest or an index, with all that it refers to.
type Document struct {
	MediaType string
	Data      []byte
	Blobs     [][]byte
	Children  []Document
	// Platform, as os/arch, and Annotations describe it in an index.
	Platform    string
	Annotations map[string]string
	fillers     []*filler
}

// Digest returns the document's digest.
func (d Document) Digest() string { return Digest(d.Data) }

type object = map[string]any

func descriptor(mediaType string, data []byte, annotations map[string]string) object {
	d := object{"mediaType": mediaType, "digest": Digest(data), "size": len(data)}
	if annotations != nil {
		d["annotations"] = annotations
	}
	return d
}

func encode(v any) []byte {
	data, err := json.Marshal(v)
	check(err)
	return data
}

// Manifest returns the image's manifest.
func (img Image) Manifest() Document {
	if img.Arch == "" {
		img.Arch = runtime.GOARCH
	}
	d, configType := Document{MediaType: OCIManifest, Platform: "linux/" + img.Arch}, "application/vnd.oci.image.config.v1+json"
	if img.Docker {
		d.MediaType, configType = DockerManifest, "application/vnd.docker.container.image.v1+json"
	}
	layers, diffIDs := []object{}, []string{}
	for _, l := range img.Layers {
		if img.Docker {
			l.MediaType = "application/vnd.docker.image.rootfs.diff.tar.gzip"
		}
		described := descriptor(l.MediaType, l.Blob, l.Annotations)
		if l.filler != nil {
			described["digest"], described["size"], d.fillers = l.DiffID, l.filler.tarBytes, append(d.fillers, l.filler)
		} else {
			d.Blobs = append(d.Blobs, l.Blob)
		}
		layers, diffIDs = append(layers, described), append(diffIDs, l.DiffID)
	}
	settings := object{"Env": img.Env, "User": img.User, "WorkingDir": img.Workdir}
	if img.Entrypoint != nil || img.Cmd != nil {
		settings["Entrypoint"], settings["Cmd"] = img.Entrypoint, img.Cmd
	}
	config := encode(object{
		"os": "linux", "architecture": img.Arch, "rootfs": object{"type": "layers", "diff_ids": diffIDs},
		"config": settings,
	})
	d.Blobs = append(d.Blobs, config)
	d.Data = encode(object{"schemaVersion": 2, "mediaType": d.MediaType, "config": descriptor(configType, config, nil), "layers": layers})
	return d
}

// Index returns an index of the documents.
func Index(children ...Document) Document {
	manifests := []object{}
	for _, c := range children {
		d := descriptor(c.MediaType, c.Data, c.Annotations)
		if os, arch, ok := strings.Cut(c.Platform, "/"); ok {
			d["platform"] = object{"os": os, "architecture": arch}
		}
		manifests = append(manifests, d)
	}
	return Document{MediaType: OCIIndex, Children: children, Data: encode(object{"schemaVersion": 2, "mediaType": OCIIndex, "manifests": manifests})}
}
