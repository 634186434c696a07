package simulation

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/imageref"
)

// Catalog describes images that the default team has used by name.
type Catalog struct {
	// Images is the number of records. They share Contents different disks, each of which has a
	// layer and a booted machine of its own.
	Images, Contents int
}

func imageRef(i int) imageref.Ref {
	return imageref.Ref{Registry: "registry.invalid", Repository: "tasks/" + strconv.Itoa(i), Tag: "1"}
}

// ImageName returns the reference of one of a catalog's images.
func ImageName(i int) string { return imageRef(i).String() }

// AddCatalog copies the backup of a cluster that has built its base template and has no images, and
// adds the catalog's records. Their captures appear in the hosts' store.
func (hosts *Hosts) AddCatalog(to io.Writer, backup io.Reader, c Catalog) error {
	unpacked, err := gzip.NewReader(backup)
	if err != nil {
		return err
	}
	old, err := io.ReadAll(unpacked)
	if err != nil {
		return err
	}
	_, snapshot, _ := bytes.Cut(old, []byte("\n"))
	store := state.NewStore()
	if err := store.Restore(bytes.NewReader(snapshot)); err != nil {
		return err
	}
	base, err := store.View().Template(state.DefaultTeam, state.BaseTemplate)
	if err != nil || len(base.Active.Captures) == 0 {
		return errors.New("the backup has no built base template")
	}
	model, _ := store.View().Capture(base.Active.Captures[0])

	packed, _ := gzip.NewWriterLevel(to, gzip.NoCompression) // the level is valid
	w := bufio.NewWriterSize(packed, 256<<10)
	end := bytes.LastIndexByte(old[:len(old)-1], '\n') + 1
	_, _ = w.Write(old[:end]) // Flush returns the first error
	hosts.writeCatalog(json.NewEncoder(w), c, model)
	_, _ = w.Write(old[end:])
	return errors.Join(w.Flush(), packed.Close())
}

func (hosts *Hosts) writeCatalog(enc *json.Encoder, c Catalog, model state.Capture) {
	write := func(table string, record any) {
		_ = enc.Encode(struct { // the writer keeps its error
			Table  string `json:"table"`
			Record any    `json:"record"`
		}{table, record})
	}
	capture := func(team, content string, diskOnly bool) string {
		made := model
		made.ID, made.Team, made.Image, made.DiskOnly = ids.New(ids.Built), team, content, diskOnly
		hosts.store.Copy(model.ID, made.ID)
		write("capture", made)
		return made.ID
	}
	contents, layers := make([]string, min(c.Contents, c.Images)), make([]string, min(c.Contents, c.Images))
	for i := range contents {
		contents[i], layers[i] = ids.Hash(fmt.Sprint("content ", i))[:32], ids.Hash(fmt.Sprint("layer ", i))[:32]
		write("image_layer", state.ImageLayer{Key: layers[i], Team: state.SystemTeam, Capture: capture(state.SystemTeam, "", true)})
		capture(state.DefaultTeam, contents[i], true)
		capture(state.DefaultTeam, contents[i], false)
	}
	all := make([]string, c.Images)
	for i := range all {
		all[i] = leader.ImageID(state.DefaultTeam, imageRef(i))
	}
	slices.Sort(all)
	now := time.Now()
	for i, id := range all {
		// All were used in the last half hour, so that no create has to note a new use.
		write("image", state.Image{
			ID: id, Team: state.DefaultTeam, Content: contents[i%len(contents)], Layer: layers[i%len(layers)], Checked: now.UnixMilli(), Used: now.Unix() - int64(i%1800),
		})
	}
}
