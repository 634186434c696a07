package packed

import (
	"encoding/binary"
	"math/bits"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxInlineBytes bounds a map, a slice or a pointer's value that is packed. A larger one is kept as it is, so that the
	// versions of a record and the children of a fork share it, and a read does not copy it.
	maxInlineBytes = 512
	// maxCommon bounds the values that a codec numbers.
	maxCommon = 4096
)

// Codec packs and unpacks records of one type, exactly. It works for fields of any type, so a record
// can gain one without a change here. It is safe for concurrent use.
type Codec[T any] struct {
	root    coder
	scratch sync.Pool
}

// scratch is what one call works with. Reflection would otherwise make each call allocate a record.
type scratch[T any] struct {
	record T
	packer
	unpacker
}

type packer struct {
	key  string
	data []byte
	// extras holds the values that are kept as they are, in order.
	extras []any
}

type unpacker struct {
	key, data string
	extras    []any
}

// coder packs and unpacks the values of one type. They are addressable, and unpack begins with a zero one.
type coder struct {
	pack   func(*packer, reflect.Value)
	unpack func(*unpacker, reflect.Value)
}

// NewCodec returns a codec. Each of the common types is comparable and has few different values,
// which the codec keeps for good and packs as numbers.
func NewCodec[T any](common ...reflect.Type) *Codec[T] {
	return &Codec[T]{root: coderOf(reflect.TypeFor[T](), common, nil), scratch: sync.Pool{New: func() any { return new(scratch[T]) }}}
}

// Pack returns the entry of a record.
func (c *Codec[T]) Pack(key string, record *T) Entry {
	s, _ := c.scratch.Get().(*scratch[T])
	defer c.scratch.Put(s)
	p := &s.packer
	p.key, p.data, p.extras = key, p.data[:0], nil
	c.root.pack(p, reflect.ValueOf(record).Elem())
	e := Entry{Key: key, Value: string(p.data)}
	if len(p.extras) > 0 {
		e.Extra = new(p.extras)
	}
	return e
}

// Unpack returns the record of an entry. Its strings share one copy of the entry.
func (c *Codec[T]) Unpack(e Entry) T {
	s, _ := c.scratch.Get().(*scratch[T])
	both := e.Key + e.Value
	s.unpacker = unpacker{key: both[:len(e.Key)], data: both[len(e.Key):]}
	if extras, ok := e.Extra.(*[]any); ok {
		s.unpacker.extras = *extras
	}
	v := reflect.ValueOf(&s.record).Elem()
	c.root.unpack(&s.unpacker, v)
	record := s.record
	v.SetZero()
	c.scratch.Put(s)
	return record
}

func (p *packer) number(n uint64) { p.data = binary.AppendUvarint(p.data, n) }

func (u *unpacker) number() (n uint64) {
	n, u.data = uvarint(u.data)
	return n
}

// text packs a string as 0 if it is the key, and else as its length plus 1 and its bytes.
func (p *packer) text(s string) {
	if s == p.key {
		p.number(0)
		return
	}
	p.number(uint64(len(s)) + 1)
	p.data = append(p.data, s...)
}

func (u *unpacker) text() (s string) {
	n := u.number()
	if n == 0 {
		return u.key
	}
	s, u.data = u.data[:n-1], u.data[n-1:]
	return s
}

// orExtra is the coder of a type of which only some values are packed. pack reports whether this one
// is, and begins it with a number above 0, which unpack gets.
func orExtra(pack func(*packer, reflect.Value) bool, unpack func(_ *unpacker, _ reflect.Value, first uint64)) coder {
	return coder{func(p *packer, v reflect.Value) {
		if size, extras := len(p.data), len(p.extras); !pack(p, v) || len(p.data)-size > maxInlineBytes {
			kept := reflect.New(v.Type())
			kept.Elem().Set(v)
			p.data, p.extras = append(p.data[:size], 0), append(p.extras[:extras], kept.Interface())
		}
	}, func(u *unpacker, v reflect.Value) {
		if first := u.number(); first > 0 {
			unpack(u, v, first)
			return
		}
		v.Set(reflect.ValueOf(u.extras[0]).Elem())
		u.extras = u.extras[1:]
	}}
}

// coderOf returns the coder of a type that is part of the outer ones.
func coderOf(t reflect.Type, common, outer []reflect.Type) coder {
	switch zero := reflect.Zero(t); {
	case slices.Contains(outer, t):
	case slices.Contains(common, t):
		return commonCoder()
	case t == reflect.TypeFor[time.Time]():
		return orExtra(packTime, unpackTime)
	case t == reflect.TypeFor[map[string]string]():
		return orExtra(packMap, unpackMap)
	case t.Kind() == reflect.String:
		return coder{func(p *packer, v reflect.Value) { p.text(v.String()) }, func(u *unpacker, v reflect.Value) { v.SetString(u.text()) }}
	case zero.CanInt():
		return coder{func(p *packer, v reflect.Value) { p.number(uint64(v.Int())) }, func(u *unpacker, v reflect.Value) { v.SetInt(int64(u.number())) }}
	case zero.CanUint():
		return coder{func(p *packer, v reflect.Value) { p.number(v.Uint()) }, func(u *unpacker, v reflect.Value) { v.SetUint(u.number()) }}
	case t.Kind() == reflect.Bool:
		return coder{packBool, func(u *unpacker, v reflect.Value) { v.SetBool(u.number() > 0) }}
	case t.Kind() == reflect.Slice:
		return sliceCoder(coderOf(t.Elem(), common, append(outer, t)))
	case t.Kind() == reflect.Pointer:
		return pointerCoder(coderOf(t.Elem(), common, append(outer, t)))
	case t.Kind() == reflect.Map && t.Key() == reflect.TypeFor[string]():
		return mapCoder(coderOf(t.Elem(), common, append(outer, t)))
	case t.Kind() == reflect.Struct && t.NumField() <= 64:
		var fields []coder
		for f := range t.Fields() {
			if f.IsExported() {
				fields = append(fields, coderOf(f.Type, common, append(outer, t)))
			}
		}
		if len(fields) == t.NumField() {
			return structCoder(fields)
		}
	}
	return orExtra(func(*packer, reflect.Value) bool { return false }, nil)
}

func packBool(p *packer, v reflect.Value) {
	if v.Bool() {
		p.number(1)
	} else {
		p.number(0)
	}
}

// structCoder packs a bit for each field that is not zero, and then those fields.
func structCoder(fields []coder) coder {
	return coder{func(p *packer, v reflect.Value) {
		var set uint64
		for i := range fields {
			if !v.Field(i).IsZero() {
				set |= 1 << i
			}
		}
		for p.number(set); set != 0; set &= set - 1 {
			i := bits.TrailingZeros64(set)
			fields[i].pack(p, v.Field(i))
		}
	}, func(u *unpacker, v reflect.Value) {
		for set := u.number(); set != 0; set &= set - 1 {
			i := bits.TrailingZeros64(set)
			fields[i].unpack(u, v.Field(i))
		}
	}}
}

func sliceCoder(element coder) coder {
	return orExtra(func(p *packer, v reflect.Value) bool {
		limit := len(p.data) + maxInlineBytes
		p.number(uint64(v.Len()) + 1)
		for i := 0; i < v.Len() && len(p.data) <= limit; i++ {
			element.pack(p, v.Index(i))
		}
		return !v.IsNil()
	}, func(u *unpacker, v reflect.Value, first uint64) {
		n := int(first - 1)
		if n == 0 {
			v.Set(reflect.MakeSlice(v.Type(), 0, 0))
		}
		v.Grow(n)
		v.SetLen(n)
		v.SetCap(n)
		for i := range n {
			element.unpack(u, v.Index(i))
		}
	})
}

func pointerCoder(element coder) coder {
	return orExtra(func(p *packer, v reflect.Value) bool {
		if p.number(1); !v.IsNil() {
			element.pack(p, v.Elem())
		}
		return !v.IsNil()
	}, func(u *unpacker, v reflect.Value, _ uint64) {
		v.Set(reflect.New(v.Type().Elem()))
		element.unpack(u, v.Elem())
	})
}

// mapCoder does what packMap and unpackMap do, more slowly and for values of any type.
func mapCoder(element coder) coder {
	return orExtra(func(p *packer, v reflect.Value) bool {
		names, value := v.MapKeys(), reflect.New(v.Type().Elem()).Elem()
		slices.SortFunc(names, func(a, b reflect.Value) int { return strings.Compare(a.String(), b.String()) })
		p.number(uint64(len(names)) + 1)
		for _, name := range names {
			p.text(name.String())
			value.Set(v.MapIndex(name))
			element.pack(p, value)
		}
		return !v.IsNil()
	}, func(u *unpacker, v reflect.Value, first uint64) {
		v.Set(reflect.MakeMap(v.Type()))
		for range first - 1 {
			name, value := u.text(), reflect.New(v.Type().Elem()).Elem()
			element.unpack(u, value)
			v.SetMapIndex(reflect.ValueOf(name), value)
		}
	})
}

// packMap sorts the names, so that equal maps give equal bytes.
func packMap(p *packer, v reflect.Value) bool {
	m, _ := reflect.TypeAssert[map[string]string](v)
	names, size := make([]string, 0, 16), 0
	for name, value := range m {
		if names, size = append(names, name), size+len(name)+len(value)+2; size > maxInlineBytes {
			return false
		}
	}
	slices.Sort(names)
	p.number(uint64(len(m)) + 1)
	for _, name := range names {
		p.text(name)
		p.text(m[name])
	}
	return m != nil
}

func unpackMap(u *unpacker, v reflect.Value, first uint64) {
	m := make(map[string]string, first-1)
	for range first - 1 {
		name := u.text()
		m[name] = u.text()
	}
	v.Set(reflect.ValueOf(m))
}

func packTime(p *packer, v reflect.Value) bool {
	t, _ := reflect.TypeAssert[*time.Time](v.Addr())
	p.number(uint64(t.Nanosecond()) + 1)
	p.number(uint64(t.Unix()))
	return t.Location() == time.UTC
}

func unpackTime(u *unpacker, v reflect.Value, first uint64) {
	t, _ := reflect.TypeAssert[*time.Time](v.Addr())
	*t = time.Unix(int64(u.number()), int64(first-1)).UTC()
}

// commonCoder numbers values from 1, in the order in which it first packs them.
func commonCoder() coder {
	var mu sync.Mutex
	numbers := map[any]uint64{}
	var values atomic.Pointer[[]reflect.Value]
	values.Store(new([]reflect.Value))
	return orExtra(func(p *packer, v reflect.Value) bool {
		mu.Lock()
		defer mu.Unlock()
		value := v.Interface()
		if numbers[value] == 0 && len(numbers) < maxCommon {
			values.Store(new(append(*values.Load(), reflect.ValueOf(value))))
			numbers[value] = uint64(len(*values.Load()))
		}
		p.number(numbers[value])
		return numbers[value] > 0
	}, func(_ *unpacker, v reflect.Value, number uint64) { v.Set((*values.Load())[number-1]) })
}
