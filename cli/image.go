package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// maxPasswordBytes is above the server's limit, so that a long password is refused there and not cut short here.
const maxPasswordBytes = 64 << 10

// dockerCredentials returns what Docker's config file or its helpers have for a registry, or nil.
func dockerCredentials(ctx context.Context, host string) (*client.RegistryCredentials, error) {
	registry, err := name.NewRegistry(host)
	if err != nil {
		return nil, err
	}
	var found *authn.AuthConfig
	auth, err := authn.Resolve(ctx, authn.DefaultKeychain, registry)
	if err == nil {
		found, err = authn.Authorization(ctx, auth)
	}
	if err != nil {
		return nil, fmt.Errorf("read Docker's credentials for %s: %w", host, err)
	}
	if found.Password == "" && found.IdentityToken == "" {
		return nil, nil
	}
	return &client.RegistryCredentials{Username: found.Username, Password: found.Password, IdentityToken: found.IdentityToken}, nil
}

func pullCommand(a *app) *cobra.Command {
	var spec client.TemplateSpec
	cmd := a.remote("pull IMAGE", "Make a template of an OCI image, or bring one up to date", func(ctx context.Context, args []string) error {
		ref, err := imageref.Parse(args[0])
		if err != nil {
			return err
		}
		if spec.Image = args[0]; spec.Name == "" {
			spec.Name = strings.ReplaceAll(path.Base(ref.Repository), ".", "-")
		}
		// A broken credential helper only gets a warning, because the team's stored login may be enough.
		if spec.RegistryCredentials, err = dockerCredentials(ctx, ref.Registry); err != nil {
			a.say("warren: %v", err)
		}
		ctx, stop := interruptible(ctx)
		defer stop()
		return a.pullTemplate(ctx, spec)
	})
	cmd.Long = cmd.Short + ".\n\nCredentials from Docker's config file are used for this pull alone. Without them the team's are."
	flags := cmd.Flags()
	flags.StringVar(&spec.Name, "name", "", "the template's `name` (default: the last part of the repository)")
	flags.IntVar(&spec.CPUCount, "cpu-count", 0, "the `number` of virtual CPUs (default 2)")
	flags.IntVar(&spec.MemoryMB, "memory-mb", 0, "the memory, in `MiB` (default 512)")
	flags.IntVar(&spec.DiskMB, "disk-mb", 0, "the disk, in `MiB` (default: 8192, or more if the image needs it)")
	addRateLimitFlags(flags, &spec.RateLimits)
	return cmd
}

func (a *app) pullTemplate(ctx context.Context, spec client.TemplateSpec) error {
	t, err := a.api.Template(ctx, spec.Name)
	isNew := errors.Is(err, client.ErrNotFound)
	switch {
	case isNew:
		t, err = a.api.CreateTemplate(ctx, spec)
	case err == nil && t.Spec.Image == "":
		return fmt.Errorf("template %q was not made from an image, and a pull would replace it\nChoose another --name", spec.Name)
	case err == nil:
		// Settings that the command line does not give keep their values.
		was := t.Spec
		was.Image, was.RegistryCredentials = spec.Image, spec.RegistryCredentials
		was.CPUCount, was.MemoryMB, was.DiskMB = cmp.Or(spec.CPUCount, was.CPUCount), cmp.Or(spec.MemoryMB, was.MemoryMB), cmp.Or(spec.DiskMB, was.DiskMB)
		was.RateLimits = withRateLimits(was.RateLimits, spec.RateLimits)
		t, err = a.api.RebuildTemplate(ctx, t.ID, was)
	}
	if err != nil {
		return err
	}
	build, err := a.api.FollowBuild(ctx, t.ID, t.Build.ID, a.showBuildLine)
	if err == nil && build.Status != client.BuildReady {
		err = errors.New(build.Failure)
	}
	if err != nil {
		if isNew {
			err = errors.Join(err, a.api.DeleteTemplate(context.WithoutCancel(ctx), t.ID))
		}
		return err
	}
	if t, err = a.api.Template(ctx, t.ID); err != nil {
		return err
	}
	return a.result(t, t.Spec.Name)
}

func imageCommand(a *app) *cobra.Command {
	evict := a.remote("evict IMAGE", "Forget an image that was used by name, and free what only it needs", func(ctx context.Context, args []string) error {
		if err := a.api.EvictImage(ctx, args[0]); err != nil {
			return err
		}
		return a.result(map[string]string{"image": args[0]}, args[0])
	})
	return group("image", "Manage images that are used by name", evict)
}

func registryCommand(a *app) *cobra.Command {
	type T = client.Registry
	columns := []column[T]{
		{"Host", func(r T) any { return r.Host }},
		{"Username", func(r T) any { return r.Username }},
		{"Updated", func(r T) any { return r.UpdatedAt }},
	}
	var username string
	login := a.remote("login HOST", "Store the team's credentials for a registry", func(ctx context.Context, args []string) error {
		credentials, err := a.credentials(ctx, args[0], username)
		if err != nil {
			return err
		}
		r, err := a.api.PutRegistry(ctx, args[0], *credentials)
		if err != nil {
			return err
		}
		if r.Warning != "" {
			a.say("warren: %s", r.Warning)
		}
		return a.result(r, r.Host)
	})
	login.Long = login.Short + ".\n\nWith --username, the password is read from standard input. Without it, both come from Docker's config file."
	login.Example = `  printenv AWS_SECRET_ACCESS_KEY | warren registry login 123456789012.dkr.ecr.eu-west-1.amazonaws.com -u "$AWS_ACCESS_KEY_ID"
  warren registry login us-docker.pkg.dev -u _json_key < service-account.json`
	login.Flags().StringVarP(&username, "username", "u", "", "the `name` to log in with")
	logout := removeCommand(a, "logout HOST", "Forget the team's credentials for a registry",
		(*client.Client).DeleteRegistry, "registry list", "host", "%s")
	return group("registry", "Manage the team's credentials for registries",
		login, logout, listCommand(a, "registries", columns, (*client.Client).Registries))
}

func (a *app) credentials(ctx context.Context, host, username string) (*client.RegistryCredentials, error) {
	host, err := imageref.ParseRegistry(host)
	if err != nil {
		return nil, err
	}
	if username == "" {
		found, err := dockerCredentials(ctx, host)
		if err == nil && found == nil {
			err = fmt.Errorf("there is no login for %s in Docker's config file\nGive --username, and the password on standard input", host)
		}
		return found, err
	}
	password, err := a.askSecret("Password: ")
	text := strings.TrimRight(strings.TrimPrefix(password, "\ufeff"), "\r\n")
	return &client.RegistryCredentials{Username: username, Password: text}, err
}
