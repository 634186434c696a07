package state

import (
	"encoding/json"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxDockerImageBytes bounds one team's records together. Changing it changes what a stored log means.
const MaxDockerImageBytes = 64 << 20

// DockerImage is a team's record of an image as Docker's clients see it. It holds no capture.
type DockerImage struct {
	Team string `json:"team"`
	ID   string `json:"id"`
	// Tags are sorted, and have their full spelling.
	Tags         []string        `json:"tags,omitempty"`
	Source       string          `json:"source"`
	Config       json.RawMessage `json:"config,omitempty"`
	Architecture string          `json:"architecture,omitempty"`
	SizeBytes    int64           `json:"size_bytes,omitempty"`
	Author       string          `json:"author,omitempty"`
	Comment      string          `json:"comment,omitempty"`
	CreatedAt    time.Time       `json:"created_at,omitzero"`
}

var dockerImages = table[DockerImage]{name: "docker_image", id: func(d *DockerImage) string { return key(d.Team, d.ID) },
	indexes: map[string]func(*DockerImage) []string{
		byName: func(d *DockerImage) (keys []string) {
			for _, tag := range d.Tags {
				keys = append(keys, key(d.Team, tag))
			}
			return keys
		},
	}}

// storedBytes is about what the record takes.
func (d DockerImage) storedBytes() int {
	const perRecord, perTag = 256, 64
	n := perRecord + len(d.Source) + len(d.Config) + len(d.Architecture) + len(d.Author) + len(d.Comment)
	for _, tag := range d.Tags {
		n += perTag + len(tag)
	}
	return n
}

// DockerImages yields the team's records whose IDs come after the given one, by ID.
func (v ImageView) DockerImages(team, after string) iter.Seq[DockerImage] {
	return func(yield func(DockerImage) bool) {
		for d := range dockerImages.from(v.txn, byID, key(team, after), true) {
			if d.Team != team || d.ID != after && !yield(d) {
				return
			}
		}
	}
}

// DockerImage finds a record as Docker does: by a tag, and else by its ID or the beginning of that.
// If ref is a tag, it also returns that tag's full spelling.
func (v ImageView) DockerImage(team, ref string) (_ DockerImage, tag string, _ error) {
	id := "sha256:" + strings.TrimPrefix(ref, "sha256:")
	if name, err := imageref.Parse(ref); err == nil && name.Digest != "" {
		id = name.Digest
	} else if d, ok := dockerImages.first(v.txn, byName, key(team, name.String())); ok {
		return d, name.String(), nil
	}
	var found DockerImage
	for d := range dockerImages.under(v.txn, byID, key(team, id)) {
		if found.ID != "" {
			return DockerImage{}, "", rpc.Errorf(rpc.Invalid, "the IDs of several images begin with %.100q", ref)
		}
		found = d
	}
	if found.ID == "" || id == "sha256:" {
		return DockerImage{}, "", notFound("image", ref)
	}
	return found, "", nil
}

// PutDockerImage adds or replaces a record. It keeps the tags that it had, and takes its new ones from other records.
type PutDockerImage struct {
	Image DockerImage `json:"image"`
}

func (c PutDockerImage) apply(tx *tx) error {
	d := c.Image
	old, _ := dockerImages.first(tx.txn, byID, key(d.Team, d.ID))
	for _, tag := range d.Tags {
		tx.untagDockerImage(d.Team, tag)
	}
	d.Tags = slices.Compact(slices.Sorted(slices.Values(slices.Concat(old.Tags, d.Tags))))
	tx.putDockerImage(d)
	if tx.view().counted(dockerBytesCounter(d.Team)) > MaxDockerImageBytes {
		return rpc.Errorf(rpc.Conflict, "the records of a team's Docker images can take at most %d MiB: remove some with `docker rmi`", MaxDockerImageBytes>>20)
	}
	return nil
}

// dockerBytesCounter adds up the storedBytes of a team's records.
func dockerBytesCounter(team string) string { return key("docker bytes", team) }

func (tx *tx) putDockerImage(d DockerImage) {
	growth := d.storedBytes()
	if old, ok := dockerImages.first(tx.txn, byID, key(d.Team, d.ID)); ok {
		growth -= old.storedBytes()
	}
	tx.count(dockerBytesCounter(d.Team), growth)
	dockerImages.put(tx.txn, d)
}

func (tx *tx) deleteDockerImage(d DockerImage) {
	tx.count(dockerBytesCounter(d.Team), -d.storedBytes())
	dockerImages.delete(tx.txn, d)
}

func (tx *tx) untagDockerImage(team, tag string) {
	if d, ok := dockerImages.first(tx.txn, byName, key(team, tag)); ok {
		d.Tags = slices.DeleteFunc(slices.Clone(d.Tags), func(other string) bool { return other == tag })
		tx.putDockerImage(d)
	}
}

// RemoveDockerImage removes a tag or, without one, the record with that ID. An unknown one is ignored.
type RemoveDockerImage struct {
	Team string `json:"team"`
	ID   string `json:"id"`
	Tag  string `json:"tag,omitempty"`
}

func (c RemoveDockerImage) apply(tx *tx) error {
	if c.Tag != "" {
		tx.untagDockerImage(c.Team, c.Tag)
	} else if d, ok := dockerImages.first(tx.txn, byID, key(c.Team, c.ID)); ok {
		tx.deleteDockerImage(d)
	}
	return nil
}

func (tx *tx) forgetDockerImages(team string) {
	for d := range tx.view().Images().DockerImages(team, "") {
		tx.deleteDockerImage(d)
	}
}
