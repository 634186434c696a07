package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync/atomic"
	"text/tabwriter"
	"time"
	"unicode"
)

// format is the value of --output.
type format string

const (
	formatTable format = "table"
	formatJSON  format = "json"
)

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(s string) error {
	if format(s) != formatTable && format(s) != formatJSON {
		return errors.New("want table or json")
	}
	*f = format(s)
	return nil
}

// console is the user's side of a command: its results, messages, prompts and line of progress.
type console struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	output         format
	// stopProgress is set while a line of progress may be showing.
	stopProgress atomic.Pointer[func()]
}

// say tells the user something on standard error.
func (c *console) say(format string, args ...any) {
	c.clearProgress()
	_, _ = fmt.Fprintln(c.stderr, escapeLines(fmt.Sprintf(format, args...)))
}

// result prints v as JSON under --output json, and otherwise the lines.
func (c *console) result(v any, lines ...string) error {
	c.clearProgress()
	if c.output == formatJSON {
		enc := json.NewEncoder(c.stdout)
		enc.SetIndent("", "  ")
		enc.SetEscapeHTML(false)
		return enc.Encode(v)
	}
	for _, line := range lines {
		if _, err := fmt.Fprintln(c.stdout, escapeLines(line)); err != nil {
			return err
		}
	}
	return nil
}

// column is one column of a table of T, or one line in the description of a single T.
type column[T any] struct {
	title string
	value func(T) any
}

// printTable prints one row for each item.
func printTable[T any](a *app, items []T, columns []column[T]) error {
	rows := make([][]any, len(items)+1)
	for _, c := range columns {
		rows[0] = append(rows[0], strings.ToUpper(c.title))
		for i, item := range items {
			rows[i+1] = append(rows[i+1], c.value(item))
		}
	}
	return a.result(append([]T{}, items...), align(rows))
}

// printItem prints one line for each column.
func printItem[T any](a *app, item T, columns []column[T]) error {
	var rows [][]any
	for _, c := range columns {
		rows = append(rows, []any{c.title + ":", c.value(item)})
	}
	return a.result(item, align(rows))
}

func align(rows [][]any) string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, v := range row {
			cells[i] = cell(v)
		}
		_, _ = fmt.Fprintln(w, strings.Join(cells, "\t")) // a Builder takes everything
	}
	_ = w.Flush()
	return strings.TrimSuffix(b.String(), "\n")
}

// cell formats a value for a table. The text is never empty, so that awk and cut can count columns.
func cell(v any) string {
	switch v := v.(type) {
	case bool:
		if v {
			return "yes"
		}
		return "no"
	case time.Time:
		if v.IsZero() {
			return "-"
		}
		return v.Local().Format(time.RFC3339)
	}
	if s := fmt.Sprint(v); s != "" {
		return escape(s)
	}
	return "-"
}

// escape replaces control characters by escapes such as \x1b, because much of what the CLI shows comes from guests.
func escape(s string) string {
	var b strings.Builder
	for _, r := range s { // an invalid byte becomes U+FFFD
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// escapeLines is escape for text that keeps its lines.
func escapeLines(s string) string {
	lines := strings.Split(s, "\n")
	for i, line := range lines {
		lines[i] = escape(strings.ReplaceAll(strings.TrimSuffix(line, "\r"), "\t", "    "))
	}
	return strings.Join(lines, "\n")
}

// brief shortens a text for a table's cell.
func brief(s string) string {
	if runes := []rune(s); len(runes) > 60 {
		return string(runes[:57]) + "..."
	}
	return s
}

func mib(bytes int64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }
