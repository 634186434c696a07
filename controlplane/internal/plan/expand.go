package plan

import (
	"fmt"
	"regexp"

	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

// replacement finds the name in ${NAME//a/b}, whose result can be as long as the product of two values.
var replacement = regexp.MustCompile(`\$\{([^${}/]*)//`)

// maxReplacedBytes bounds what the replacements in one word could make of it at worst.
const maxReplacedBytes = 16 << 20

// expander returns a function that expands variables as a Dockerfile does. If raw is set, it leaves
// quotes as they are.
func expander(escape rune, raw bool, values map[string]string) func(string) (string, error) {
	lex := shell.NewLex(escape)
	lex.SkipProcessQuotes = raw
	return func(word string) (string, error) {
		room := maxReplacedBytes
		for _, found := range replacement.FindAllStringSubmatch(word, -1) {
			room /= len(values[found[1]]) + 1
		}
		env := &variables{values: values, limit: min(maxEnvBytes, room-len(word))}
		word, _, err := lex.ProcessWord(word, env)
		if env.exceeded() {
			return "", fmt.Errorf("a value expands to more than %d KiB, or could through ${NAME//PATTERN/TEXT}", maxEnvBytes>>10)
		}
		return word, err
	}
}

// variables is a shell.EnvGetter that bounds what one word can expand to.
type variables struct {
	values       map[string]string
	given, limit int
}

func (v *variables) Get(name string) (string, bool) {
	value, ok := v.values[name]
	if v.given += len(value); v.exceeded() {
		return "", ok
	}
	return value, ok
}

func (v *variables) Keys() []string { return nil } // only for suggestions
func (v *variables) exceeded() bool { return v.given > v.limit }
