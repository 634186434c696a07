package plan

import (
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/patternmatcher"
	mode "github.com/tonistiigi/dchapes-mode"

	"github.com/warren-vm/warren/internal/contract/buildcontext"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file gives a Dockerfile's COPY and ADD their meaning.

var (
	errGit = errors.New("a Git repository cannot be a source; clone it in a RUN, or ADD the URL of its archive")

	gitAddress = regexp.MustCompile(`^(git://|ssh://|[\w-]+@[A-Za-z0-9.-]+:|https?://[^/]+/[^?#]*\.git([?#]|$))`)
	sha256Sum  = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
)

func isURL(source string) bool {
	return strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://")
}

// copying is a COPY or an ADD. An ADD has none of the flags that only a COPY takes.
type copying struct {
	instructions.CopyCommand
	isAdd    bool
	checksum string
	unpack   *bool
}

func fromAdd(c *instructions.AddCommand) copying {
	common := instructions.CopyCommand{SourcesAndDest: c.SourcesAndDest, Chown: c.Chown, Chmod: c.Chmod, Link: c.Link, ExcludePatterns: c.ExcludePatterns}
	return copying{CopyCommand: common, isAdd: true, checksum: c.Checksum, unpack: c.Unpack}
}

// unpacks reports whether a source that is an archive is unpacked.
func (c copying) unpacks(source string) bool {
	if c.unpack != nil {
		return *c.unpack
	}
	return c.isAdd && !isURL(source)
}

// common returns what all of the instruction's sources share.
func (c copying) common() (hostrpc.Copy, error) {
	common := hostrpc.Copy{Dest: c.DestPath, Owner: c.Chown, Rules: hostrpc.DockerfileRules}
	if c.Link && c.Chmod == "" { // BuildKit ignores --link beside --chmod
		common.Rules = hostrpc.LinkRules
	}
	var err error
	if common.Mode, err = parseMode(c.Chmod); err != nil {
		if _, err := mode.Parse(c.Chmod); err != nil || strings.Trim(c.Chmod, "0123456789") == "" {
			return common, fmt.Errorf("the mode %.100q is neither an octal number from 0 to 7777 nor symbolic, as u+x is", c.Chmod)
		}
		common.ModeChange = c.Chmod
	}
	if _, err := patternmatcher.New(c.ExcludePatterns); err != nil {
		return common, fmt.Errorf("--exclude: %w", err)
	}
	switch {
	case c.checksum == "":
	case len(c.SourcePaths) != 1 || !isURL(c.SourcePaths[0]):
		return common, errors.New("--checksum needs exactly one source, which is a URL")
	case !sha256Sum.MatchString(c.checksum):
		return common, fmt.Errorf("the checksum %.200q is not sha256: and 64 lower-case hexadecimal digits", c.checksum)
	}
	return common, nil
}

// copy adds a step for each URL, for each heredoc, and for each run of other sources.
func (t *translator) copy(s *Stage, index int, step Step, c copying) error {
	common, err := c.common()
	if err != nil {
		return err
	}
	for _, source := range c.SourcePaths {
		if gitAddress.MatchString(source) {
			return errGit
		} else if isURL(source) && !c.isAdd {
			return errors.New("COPY cannot take a URL; use ADD")
		}
	}
	for rest := c.SourcePaths; len(rest) > 0; {
		one, n := common, 1
		var from Source
		if one.Extract = c.unpacks(rest[0]); isURL(rest[0]) {
			if from.Fetch, err = newFetch(rest[0], c.checksum); err != nil {
				return err
			}
			one.Selection, step.Proxies = hostrpc.Selection{Sources: []string{from.Fetch.Name}, Exact: true}, t.proxies
		} else {
			for n < len(rest) && !isURL(rest[n]) {
				n++
			}
			one.Selection = hostrpc.Selection{Sources: rest[:n], Parents: c.Parents, Exclude: c.ExcludePatterns}
			if from, err = t.source(c.From, index, one.Sources); err != nil {
				return err
			}
		}
		step.Copy, step.Sources, rest = &one, []Source{from}, rest[n:]
		s.add(step)
	}
	for _, content := range c.SourceContents {
		one := common
		one.Sources, one.Text = []string{content.Path}, &content.Data
		step.Copy, step.Sources = &one, []Source{{}}
		s.add(step)
	}
	return nil
}

func newFetch(address, checksum string) (*hostrpc.Fetch, error) {
	u, err := url.Parse(address)
	if err != nil || u.Hostname() == "" {
		return nil, errors.New("its URL is not valid") // the URL can hold a password
	}
	name := path.Base(u.Path)
	if name == "." || name == ".." || name == "/" {
		name = "__unnamed__"
	}
	return &hostrpc.Fetch{URL: address, Name: name, Checksum: checksum}, nil
}

// source returns where the stage with the index reads files: what from names, or else the context.
func (t *translator) source(from string, index int, files []string) (Source, error) {
	if from != "" {
		stage, err := t.sourceStage(from, index)
		return Source{Stage: stage}, err
	}
	for _, name := range files {
		if buildcontext.IsTerraformState(name) {
			return Source{}, fmt.Errorf("%.200q is not in the context: Terraform's state and .terraform hold secrets, and are always left out", name)
		}
	}
	if t.recipe.Context == "" {
		return Source{}, errors.New("it reads the context, and the build has none")
	}
	return Source{Upload: t.recipe.Context}, nil
}

func (t *translator) sourceStage(name string, index int) (*Stage, error) {
	name, err := expander(t.escape, false, t.globals)(name)
	if err != nil {
		return nil, err
	}
	i, err := strconv.Atoi(name)
	if err != nil {
		if i = t.stageNamed(name, len(t.stages)); i < 0 {
			return t.external(name)
		}
	}
	if i < 0 || i >= index {
		return nil, fmt.Errorf("from=%.100s does not name an earlier stage", name)
	}
	return t.stage(i)
}
