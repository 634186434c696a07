package filecopy

import (
	"path"
	"strings"

	"github.com/moby/patternmatcher"
)

// filter chooses among the files below a source, by their names from there. The zero value takes them all.
type filter struct {
	include, exclude *patternmatcher.PatternMatcher
	// fixed is the start of the pattern to include, up to its first wildcard.
	fixed string
}

// matches is what the patterns have made of a directory. It passes on to the directory's files.
type matches struct{ include, exclude patternmatcher.MatchInfo }

// newFilter includes everything if include is empty.
func newFilter(include string, exclude []string) (f filter, err error) {
	if include != "" {
		if f.include, err = patternmatcher.New([]string{include}); err != nil {
			return f, err
		}
		f.fixed = include
		if i := strings.IndexAny(include, `*?[\`); i >= 0 {
			f.fixed = include[:i]
		}
	}
	if len(exclude) > 0 {
		f.exclude, err = patternmatcher.New(exclude)
	}
	return f, err
}

// match reports whether a file is taken, and whether anything below it could be.
func (f filter) match(name string, parent matches) (take, descend bool, own matches, err error) {
	take, descend = true, true
	if f.include != nil {
		if take, own.include, err = f.include.MatchesUsingParentResults(name, parent.include); err != nil {
			return false, false, own, err
		}
		descend = take || strings.HasPrefix(name, f.fixed) || strings.HasPrefix(f.fixed, name+"/")
	}
	if f.exclude != nil {
		var excluded bool
		if excluded, own.exclude, err = f.exclude.MatchesUsingParentResults(name, parent.exclude); excluded {
			take, descend = false, descend && f.exclude.Exclusions()
		}
	}
	return take, descend, own, err
}

// splitParents splits a source of COPY --parents into the directory that is left out of the copy's names, and the pattern of
// the files below it.
func splitParents(source string) (dir, pattern string) {
	dir, pattern, ok := strings.Cut(source, "/./")
	if !ok {
		dir, pattern = "/", source
	}
	return dir, path.Join("/", pattern)[1:]
}
