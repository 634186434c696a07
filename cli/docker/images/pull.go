package images

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/moby/moby/api/pkg/authconfig"
	"github.com/moby/moby/api/types/jsonstream"
	"github.com/moby/moby/api/types/registry"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

func (s *Store) servePull(r *engine.Request) error {
	if r.Query.Get("fromSrc") != "" {
		return engine.Unsupported("importing an image from a tar", "Push the image to a registry, or build it FROM scratch with ADD.")
	}
	ref, err := pullReference(r.Query.Get("fromImage"), r.Query.Get("tag"))
	if err != nil {
		return err
	}
	if err := CheckPlatform(r.Query.Get("platform")); err != nil {
		return err
	}
	auth, err := authconfig.Decode(r.Header.Get(registry.AuthHeader))
	if err != nil {
		return engine.Invalid("%v", err)
	}
	before, _ := s.Find(r.Context(), ref.String()) // it only words the last message

	messages, greeted := r.Messages(), false
	send := func(m jsonstream.Message) {
		if !greeted {
			messages.Send(jsonstream.Message{ID: ref.Identifier(), Status: "Pulling from " + ref.Repository})
		}
		greeted = true
		messages.Send(m)
	}
	img, err := s.pull(r.Context(), ref, *auth, func(line string) {
		// A terminal keeps one line for each ID that has a Progress.
		if layer, status, ok := strings.Cut(line, ": "); ok {
			send(jsonstream.Message{ID: layer, Status: status, Progress: &jsonstream.Progress{}})
		} else {
			send(jsonstream.Message{Status: line})
		}
	})
	if err != nil {
		return messages.End(err)
	}
	outcome := "Status: Downloaded newer image for "
	if before.ID == img.ID {
		outcome = "Status: Image is up to date for "
	}
	send(jsonstream.Message{Status: "Digest: " + img.ID})
	send(jsonstream.Message{Status: outcome + familiar(ref.String())})
	return nil
}

// pullReference joins the two parts in which clients name an image. The second is a tag or a digest.
func pullReference(name, tag string) (imageref.Ref, error) {
	ref, err := imageref.Parse(name)
	switch repository := ref.Registry + "/" + ref.Repository; {
	case err != nil:
	case strings.Contains(tag, ":"):
		ref, err = imageref.Parse(repository + "@" + tag)
	case tag != "":
		ref, err = imageref.Parse(repository + ":" + tag)
	case ref.Digest == "" && !strings.HasSuffix(name, ":"+ref.Tag):
		return ref, engine.Unsupported("pulling all the tags of a repository", "Name one tag.")
	}
	if err != nil {
		return ref, engine.Invalid("invalid reference format: %v", err)
	}
	return ref, nil
}

// pull uses the client's login if it has one, and else the team's.
func (s *Store) pull(ctx context.Context, ref imageref.Ref, auth registry.AuthConfig, progress func(line string)) (Image, error) {
	if auth.RegistryToken != "" {
		return Image{}, engine.Unsupported("a registry's bearer token as a login", "Give a username and a password, or an identity token.")
	}
	req := client.PullRequest{Image: ref.String()}
	if auth.Password != "" || auth.IdentityToken != "" {
		req.RegistryCredentials = &client.RegistryCredentials{Username: auth.Username, Password: auth.Password, IdentityToken: auth.IdentityToken}
	}
	record, err := s.api.Pull(ctx, progress, req)
	// docker-py knows a missing image by these words. Many registries refuse the login for a repository that they lack.
	switch name := familiar(ref.String()); {
	case errors.Is(err, client.ErrNotFound):
		return Image{}, engine.Errorf(http.StatusNotFound, "No such image: %s (%v)", name, err)
	case errors.Is(err, client.ErrInvalid) && strings.Contains(err.Error(), "login refused"):
		return Image{}, engine.Errorf(http.StatusNotFound, "pull access denied for %s, repository does not exist or may require a login (%v)", name, err)
	case err != nil:
		return Image{}, err
	}
	return fromRecord(record)
}
