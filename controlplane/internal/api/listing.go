package api

import (
	"encoding/base64"
	"iter"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

const maxPageSize = 100

// paging is where a page begins, and how long it may be. A limit of 0 is none.
type paging struct {
	after state.Position
	limit int
}

func parsePaging(limit, token string) (p paging, err error) {
	if p.limit = maxPageSize; limit != "" {
		if p.limit, err = strconv.Atoi(limit); err != nil || p.limit < 1 {
			return p, invalidf("limit is %.100q, and must be a positive number", limit)
		}
		p.limit = min(p.limit, maxPageSize)
	}
	if token == "" {
		return p, nil
	}
	text, err := base64.RawURLEncoding.DecodeString(token)
	at, id, _ := strings.Cut(string(text), " ")
	if err == nil {
		p.after.CreatedAt, err = time.Parse(time.RFC3339Nano, at)
	}
	if p.after.ID = id; err != nil || id == "" {
		return p, invalidf("the token of the next page is not one that this server gave")
	}
	return p, nil
}

// pageToken returns the token of the page that begins after the position.
func pageToken(last state.Position) string {
	return base64.RawURLEncoding.EncodeToString([]byte(last.CreatedAt.Format(time.RFC3339Nano) + " " + last.ID))
}

// page converts one page of the records that match. The token is empty if no more do.
func page[R, W any](records iter.Seq[R], limit int, match func(R) bool, position func(R) state.Position, wire func(R) W) (items []W, token string) {
	items = []W{}
	var last state.Position
	for r := range records {
		if !match(r) {
			continue
		}
		if len(items) == limit && limit > 0 {
			return items, pageToken(last)
		}
		items, last = append(items, wire(r)), position(r)
	}
	return items, ""
}

func sandboxPosition(sb state.Sandbox) state.Position {
	return state.Position{CreatedAt: sb.CreatedAt, ID: sb.ID}
}

func snapshotPosition(s state.Snapshot) state.Position {
	return state.Position{CreatedAt: s.CreatedAt, ID: s.ID}
}

// sandboxFilter selects sandboxes. An empty field selects all.
type sandboxFilter struct {
	phases       []state.Phase
	templateID   string
	templateName string
	startedAfter time.Time
	metadata     map[string]string
}

// setPhases reads comma-separated states. The default is running and paused.
func (f *sandboxFilter) setPhases(values []string, allowed ...state.Phase) error {
	if len(values) == 0 {
		f.phases = []state.Phase{state.Running, state.Paused}
		return nil
	}
	for name := range strings.SplitSeq(strings.Join(values, ","), ",") {
		if !slices.Contains(allowed, state.Phase(name)) {
			return invalidf("state is %.100q, and must be one of %v", name, allowed)
		}
		f.phases = append(f.phases, state.Phase(name))
	}
	return nil
}

// parseMetadata reads a filter, which is a form such as "job=7&owner=evals". E2B's clients escape each
// key and value once more before they put it in the form.
func parseMetadata(text string, escapedTwice bool) (map[string]string, error) {
	if text == "" {
		return nil, nil
	}
	unescape := func(part string) (string, error) {
		part, err := url.QueryUnescape(part)
		if err != nil || !escapedTwice {
			return part, err
		}
		return url.PathUnescape(part)
	}
	metadata := map[string]string{}
	for pair := range strings.SplitSeq(text, "&") {
		k, v, isPair := strings.Cut(pair, "=")
		key, badKey := unescape(k)
		value, badValue := unescape(v)
		switch _, twice := metadata[key]; {
		case !isPair || badKey != nil || badValue != nil:
			return nil, invalidf("the metadata filter is malformed: %.100q is not an escaped KEY=VALUE", pair)
		case twice:
			return nil, invalidf("the metadata filter names %.100q twice", key)
		}
		metadata[key] = value
	}
	return metadata, nil
}

// setTemplate also finds the sandboxes of a template that is gone, by the name that it had.
func (f *sandboxFilter) setTemplate(view state.View, team, ref string) {
	if !view.Templates().NamesImage(team, ref) {
		ref = state.PlainName(team, ref)
	}
	if t, err := view.Templates().Find(team, ref); err == nil {
		f.templateID = t.ID
	} else if s, err := view.Snapshot(team, ref); err == nil {
		f.templateID = s.ID
	} else {
		f.templateID, f.templateName = ref, ref
	}
}

func (f *sandboxFilter) match(sb state.Sandbox) bool {
	return slices.Contains(f.phases, sb.Phase) && hasMetadata(sb.Metadata, f.metadata) && isRemembered(sb) && !sb.CreatedAt.Before(f.startedAfter) &&
		(f.templateID == "" || f.templateID == sb.TemplateID || f.templateName != "" && f.templateName == sb.TemplateName)
}

// isRemembered reports whether users may see the sandbox, or that it has ended and why.
func isRemembered(sb state.Sandbox) bool {
	if sb.Phase != state.Ended {
		return sb.Phase == state.Running || sb.Phase == state.Paused
	}
	return sb.End.Cause != state.Deleted && !sb.End.Acknowledged && time.Since(sb.End.At) < state.EndedKeptFor
}
