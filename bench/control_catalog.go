package bench

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/warren-vm/warren/internal/contract/imageref"
)

// This file adds images to a backup, since pulling millions would take days. It knows the control
// plane only by that file's format, which is versioned.

const (
	systemTeam  = "warren"
	defaultTeam = "default"
)

// backupLine is one record of a backup.
type backupLine[Record any] struct {
	Table  string `json:"table"`
	Record Record `json:"record"`
}

func catalogImage(i int) imageref.Ref {
	return imageref.Ref{Registry: "registry.invalid", Repository: "tasks/" + strconv.Itoa(i), Tag: "1"}
}

// addCatalog copies the backup of a cluster that has built its base template and has no images, and
// adds images that the default team has used by name. They share that many contents, each of which
// has a layer, a disk and a booted machine of its own. Those captures appear in the hosts' store.
func (hosts *simulatedHosts) addCatalog(to io.Writer, backup io.Reader, images, contents int) error {
	unpacked, err := gzip.NewReader(backup)
	if err != nil {
		return err
	}
	old, err := io.ReadAll(unpacked)
	if err != nil {
		return err
	}
	model, err := bootedCapture(old)
	if err != nil {
		return err
	}
	packed, _ := gzip.NewWriterLevel(to, gzip.NoCompression) // the level is valid
	w := bufio.NewWriterSize(packed, 256<<10)
	end := bytes.LastIndexByte(old[:len(old)-1], '\n') + 1
	_, _ = w.Write(old[:end]) // Flush returns the first error
	hosts.writeCatalog(json.NewEncoder(w), images, min(contents, images), model)
	_, _ = w.Write(old[end:])
	return errors.Join(w.Flush(), packed.Close())
}

// bootedCapture returns the first record of a capture that has memory.
func bootedCapture(backup []byte) (map[string]any, error) {
	for text := range bytes.Lines(backup) {
		var line backupLine[map[string]any]
		if json.Unmarshal(text, &line) == nil && line.Table == "capture" && line.Record["disk_only"] != true {
			return line.Record, nil
		}
	}
	return nil, errors.New("the backup has no built base template")
}

func (hosts *simulatedHosts) writeCatalog(enc *json.Encoder, images, contents int, model map[string]any) {
	write := func(table string, record any) { _ = enc.Encode(backupLine[any]{table, record}) } // the writer keeps its error
	capture := func(team, content string, diskOnly bool, i int) string {
		made, id := maps.Clone(model), "b"+imageref.Hash(team, diskOnly, i)[:19]
		made["id"], made["team"], made["image"], made["disk_only"] = id, team, content, diskOnly
		hosts.store.Copy(fmt.Sprint(model["id"]), id)
		write("capture", made)
		return id
	}
	content, layer := make([]string, contents), make([]string, contents)
	for i := range contents {
		content[i], layer[i] = imageref.Hash("content", i), imageref.Hash("layer", i)
		write("image_layer", map[string]string{"key": layer[i], "team": systemTeam, "capture": capture(systemTeam, "", true, i)})
		capture(defaultTeam, content[i], true, i)
		capture(defaultTeam, content[i], false, i)
	}
	ids := make([]string, images)
	for i := range ids {
		ids[i] = imageref.RecordID(defaultTeam, catalogImage(i))
	}
	slices.Sort(ids)
	now := time.Now()
	for i, id := range ids {
		// All were used in the last half hour, so that no create has to note a new use.
		write("image", struct {
			ID      string `json:"id"`
			Team    string `json:"team"`
			Content string `json:"content"`
			Layer   string `json:"layer"`
			Checked int64  `json:"checked"`
			Used    int64  `json:"used"`
		}{id, defaultTeam, content[i%contents], layer[i%contents], now.UnixMilli(), now.Unix() - int64(i%1800)})
	}
}
