package api

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// checkNulls refuses a null in a list or a map, which decoding has turned into an empty string. The
// data has been decoded into a value of the type t.
func checkNulls(data []byte, t reflect.Type, path string) error {
	if !bytes.Contains(data, []byte("null")) {
		return nil
	}
	var value any
	if err := json.Unmarshal(data, &value); err != nil {
		return invalidf("bad request body: %.200v", err)
	}
	return checkValue(value, t, path)
}

func checkValue(value any, t reflect.Type, path string) error {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == reflect.TypeFor[json.RawMessage]() || t == reflect.TypeFor[map[string]json.RawMessage]() {
		return nil // it is checked when it is decoded
	}
	object, _ := value.(map[string]any)
	switch t.Kind() {
	case reflect.Slice:
		list, _ := value.([]any)
		for i, element := range list {
			if err := checkElement(element, t.Elem(), fmt.Sprintf("%s[%d]", path, i)); err != nil {
				return err
			}
		}
	case reflect.Map, reflect.Struct:
		for _, key := range slices.Sorted(maps.Keys(object)) {
			if err := checkMember(object[key], t, key, strings.TrimPrefix(path+"."+key, ".")); err != nil {
				return err
			}
		}
	default:
	}
	return nil
}

func checkElement(value any, t reflect.Type, path string) error {
	if value == nil {
		return invalidf("%.200s cannot be null", path)
	}
	return checkValue(value, t, path)
}

// checkMember checks the value of one key of a map or a struct. A null field counts as absent.
func checkMember(value any, of reflect.Type, key, path string) error {
	if of.Kind() == reflect.Map {
		return checkElement(value, of.Elem(), path)
	}
	for _, field := range reflect.VisibleFields(of) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); strings.EqualFold(name, key) {
			return checkValue(value, field.Type, path)
		}
	}
	return nil
}
