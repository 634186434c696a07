package api

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/warren-vm/warren/controlplane/client"
)

// checkBlanks refuses the values that decoding has turned into something else than they say: a null in
// a list or a map, which becomes an empty string, and a 0 in a field where Go's zero stands for
// "absent". The data has been decoded into a value of the type t.
func checkBlanks(data []byte, t reflect.Type, path string) error {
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
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		if !strings.EqualFold(name, key) {
			continue
		}
		isQuota := of == reflect.TypeFor[client.Resources]() // where 0 is how a caller says "no limit"
		if value == 0.0 && field.Type.Kind() == reflect.Int && options == "omitempty" && !isQuota {
			return invalidf("%.200s cannot be 0; leave it out for the default", path)
		}
		return checkValue(value, field.Type, path)
	}
	return nil
}
