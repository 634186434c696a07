package packed

import (
	"cmp"
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// JSONReader returns a function that does what json.Unmarshal does for a zero record. It is several
// times as fast for what json.Marshal has written without escapes, and leaves all else to json.Unmarshal.
// With millions of records, that would be most of the time that a node takes to start.
func JSONReader[T any]() func(data []byte, record *T) error {
	scan := scannerOf(reflect.TypeFor[T](), nil)
	return func(data []byte, record *T) error {
		v := reflect.ValueOf(record).Elem()
		if text := string(data); !strings.Contains(text, `\`) && utf8.ValidString(text) {
			if rest, ok := scan(text, v); ok && rest == "" {
				return nil
			}
		}
		v.SetZero()
		return json.Unmarshal(data, record)
	}
}

// scanner reads the value that the text begins with into v, and returns the text after it.
type scanner func(text string, v reflect.Value) (rest string, ok bool)

func scanNothing(string, reflect.Value) (string, bool) { return "", false }

// scannerOf returns the scanner of a type that is part of the outer ones.
func scannerOf(t reflect.Type, outer []reflect.Type) scanner {
	switch pointer, zero := reflect.PointerTo(t), reflect.Zero(t); {
	case t == reflect.TypeFor[time.Time]():
		return scanTime
	case slices.Contains(outer, t), pointer.Implements(reflect.TypeFor[json.Unmarshaler]()), pointer.Implements(reflect.TypeFor[encoding.TextUnmarshaler]()):
	case t == reflect.TypeFor[map[string]string]():
		return scanMap
	case t.Kind() == reflect.String:
		return func(text string, v reflect.Value) (string, bool) {
			s, rest, ok := cutString(text)
			v.SetString(s)
			return rest, ok
		}
	case t.Kind() == reflect.Bool:
		return func(text string, v reflect.Value) (string, bool) {
			v.SetBool(strings.HasPrefix(text, "true"))
			return strings.CutPrefix(text, strconv.FormatBool(v.Bool()))
		}
	case zero.CanInt(), zero.CanUint():
		return scanNumber
	case t.Kind() == reflect.Slice:
		return sliceScanner(scannerOf(t.Elem(), append(outer, t)))
	case t.Kind() == reflect.Struct:
		return structScanner(t, append(outer, t))
	}
	return scanNothing
}

func cutString(text string) (s, rest string, ok bool) {
	if text, ok = strings.CutPrefix(text, `"`); !ok {
		return "", "", false
	}
	end := strings.IndexByte(text, '"')
	return text[:max(end, 0)], text[end+1:], end >= 0
}

func scanTime(text string, v reflect.Value) (string, bool) {
	s, rest, ok := cutString(text)
	t, _ := reflect.TypeAssert[*time.Time](v.Addr())
	return rest, ok && t.UnmarshalText([]byte(s)) == nil
}

func scanNumber(text string, v reflect.Value) (string, bool) {
	end := 0
	for end < len(text) && (text[end] == '-' || '0' <= text[end] && text[end] <= '9') {
		end++
	}
	if v.CanUint() {
		n, err := strconv.ParseUint(text[:end], 10, v.Type().Bits())
		v.SetUint(n)
		return text[end:], err == nil
	}
	n, err := strconv.ParseInt(text[:end], 10, v.Type().Bits())
	v.SetInt(n)
	return text[end:], err == nil
}

// scanList reads one or more items, with commas between them and brackets around them.
func scanList(text, open, end string, item func(string) (string, bool)) (string, bool) {
	for before := open; strings.HasPrefix(text, before); before = "," {
		var ok bool
		if text, ok = item(text[1:]); !ok {
			return "", false
		} else if rest, ended := strings.CutPrefix(text, end); ended {
			return rest, true
		}
	}
	return "", false
}

func scanMap(text string, v reflect.Value) (string, bool) {
	m := map[string]string{}
	v.Set(reflect.ValueOf(m))
	return scanList(text, "{", "}", func(text string) (rest string, ok bool) {
		name, text, ok := cutString(text)
		if !ok || !strings.HasPrefix(text, ":") {
			return "", false
		}
		m[name], rest, ok = cutString(text[1:])
		return rest, ok
	})
}

func sliceScanner(element scanner) scanner {
	return func(text string, v reflect.Value) (string, bool) {
		return scanList(text, "[", "]", func(text string) (string, bool) {
			v.Grow(1)
			v.SetLen(v.Len() + 1)
			return element(text, v.Index(v.Len()-1))
		})
	}
}

type jsonField struct {
	// label is the name in quotes, and a colon.
	label string
	index []int
	scan  scanner
}

// jsonFields lists a struct's fields in the order of json.Marshal. It reports false if the struct needs
// more of that package's rules than names in tags and embedded structs.
func jsonFields(t reflect.Type, index []int, outer []reflect.Type) (fields []jsonField, ok bool) {
	for f := range t.Fields() {
		name, options, _ := strings.Cut(f.Tag.Get("json"), ",")
		path := slices.Concat(index, f.Index)
		switch {
		case !f.IsExported(), strings.Contains(options, "string"), f.Anonymous && f.Type.Kind() != reflect.Struct:
			return nil, false
		case f.Anonymous && name == "":
			inner, ok := jsonFields(f.Type, path, outer)
			if fields = append(fields, inner...); !ok {
				return nil, false
			}
		case name != "-":
			fields = append(fields, jsonField{`"` + cmp.Or(name, f.Name) + `":`, path, scannerOf(f.Type, outer)})
		}
	}
	labels := map[string]bool{}
	for _, f := range fields {
		labels[f.label] = true
	}
	return fields, len(labels) == len(fields)
}

func structScanner(t reflect.Type, outer []reflect.Type) scanner {
	fields, ok := jsonFields(t, nil, outer)
	if !ok {
		return scanNothing
	}
	return func(text string, v reflect.Value) (string, bool) {
		next := 0
		return scanList(text, "{", "}", func(text string) (string, bool) {
			for next < len(fields) {
				f := &fields[next]
				if next++; strings.HasPrefix(text, f.label) {
					return f.scan(text[len(f.label):], v.FieldByIndex(f.index))
				}
			}
			return "", false
		})
	}
}
