package engine

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
)

// Filters holds the values of each filter of a listing.
type Filters map[string][]string

// Filters reads the query parameter "filters", in either of its forms. It refuses a filter that is
// not known, since dropping one would select too much.
func (r *Request) Filters(known ...string) (Filters, error) {
	text := []byte(r.Query.Get("filters"))
	filters := Filters{}
	if len(text) > 0 && json.Unmarshal(text, &filters) != nil {
		var sets map[string]map[string]bool
		if err := json.Unmarshal(text, &sets); err != nil {
			return nil, Invalid("invalid filter: %.200v", err)
		}
		filters = Filters{}
		for name, set := range sets {
			filters[name] = slices.Sorted(maps.Keys(set))
		}
	}
	for name := range filters {
		if !slices.Contains(known, name) {
			return nil, Invalid("invalid filter '%.100s': Warren knows %s here", name, strings.Join(known, ", "))
		}
	}
	return filters, nil
}

// Any reports whether one of a filter's values matches, or the filter is not set.
func (f Filters) Any(name string, match func(value string) bool) bool {
	return len(f[name]) == 0 || slices.ContainsFunc(f[name], match)
}

// MatchLabels applies the filters "label", all of whose values must match, and "label!".
func (f Filters) MatchLabels(labels map[string]string) bool {
	hasAll := func(wanted []string) bool {
		return !slices.ContainsFunc(wanted, func(pair string) bool {
			key, want, hasValue := strings.Cut(pair, "=")
			got, ok := labels[key]
			return !ok || hasValue && got != want
		})
	}
	return hasAll(f["label"]) && (len(f["label!"]) == 0 || !hasAll(f["label!"]))
}
