package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

var volumeColumns = []column[client.Volume]{
	{"ID", func(v client.Volume) any { return v.ID }},
	{"Name", func(v client.Volume) any { return v.Spec.Name }},
	{"Size", func(v client.Volume) any { return fmt.Sprintf("%dMiB", v.Spec.SizeMB) }},
	{"Host", func(v client.Volume) any { return v.Host }},
	{"Created", func(v client.Volume) any { return v.CreatedAt }},
}

func volumeCommand(a *app) *cobra.Command {
	var spec client.VolumeSpec
	create := a.remote("create NAME", "Make an empty volume, and print its ID", func(ctx context.Context, args []string) error {
		spec.Name = args[0]
		v, err := a.api.CreateVolume(ctx, spec)
		if err != nil {
			return err
		}
		return a.result(v, v.ID)
	})
	create.Flags().IntVar(&spec.SizeMB, "size-mb", client.DefaultVolumeSizeMB, "most `MiB` that its files may take")

	var change client.VolumeSpec
	update := a.remote("update VOLUME", "Rename a volume or change its size", func(ctx context.Context, args []string) error {
		v, err := a.api.Volume(ctx, args[0])
		if err == nil {
			v, err = a.api.UpdateVolume(ctx, v.ID, client.VolumeSpec{Name: cmp.Or(change.Name, v.Spec.Name), SizeMB: cmp.Or(change.SizeMB, v.Spec.SizeMB)})
		}
		if err != nil {
			return withListHint(err, "volume list")
		}
		return printItem(a, v, volumeColumns)
	})
	update.Flags().StringVar(&change.Name, "name", "", "its new `name`")
	update.Flags().IntVar(&change.SizeMB, "size-mb", 0, "most `MiB` that its files may take")

	remove := a.remote("delete VOLUME...", "Delete volumes and their files, mounted or not", func(ctx context.Context, args []string) error {
		return withListHint(a.deleteEach(ctx, args, a.api.DeleteVolume), "volume list")
	})
	remove.Aliases = []string{"rm"}

	return group("volume", "Make, list and delete persistent volumes", create,
		listCommand(a, "volumes", volumeColumns, (*client.Client).Volumes),
		getCommand(a, "volume", volumeColumns, (*client.Client).Volume), update, remove)
}

// mounts is a repeatable VOLUME:PATH flag.
type mounts []client.Mount

func (m *mounts) Type() string { return "VOLUME:PATH" }

func (m *mounts) String() string {
	var list []string
	for _, mount := range *m {
		list = append(list, mount.Volume+":"+mount.Path)
	}
	return strings.Join(list, " ")
}

func (m *mounts) Set(text string) error {
	volume, path, ok := strings.Cut(text, ":")
	if !ok || volume == "" {
		return errors.New("want VOLUME:PATH")
	}
	*m = append(*m, client.Mount{Volume: volume, Path: path})
	return nil
}
